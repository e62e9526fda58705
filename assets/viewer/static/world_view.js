// The 3D view. The camera follows the fly and starts with north up, like the minimap and the rings.
"use strict";

const GAIT_CYCLE_M = 1.8;
const DRAG_THRESHOLD_PX = 5; // a pointer that moves further rotates the camera and picks nothing

class WorldView {
  #canvas;
  #renderer;
  #controls;
  #camera = new THREE.PerspectiveCamera(42, 1, 0.5, 400);
  #scene = new THREE.Scene();
  #overlay = new THREE.Scene(); // drawn last, so that the oversized fly does not sink into walls
  #ceilingPlane = new THREE.Plane(new THREE.Vector3(0, 0, -1)); // clips what lies above it
  #map = createMapMeshes();
  #fly = new FlyModel();
  #goal = createGoalMarker();
  #cue = createCueArrow();
  #trail;

  /** Returns null if the browser has no WebGL 2. */
  static create(canvas, ...options) {
    const context = canvas.getContext("webgl2", { antialias: true });
    return context && new WorldView(canvas, context, ...options);
  }

  /** `requestDraw` schedules a call of `draw`. A click on the floor dispatches `floorpick`. */
  constructor(canvas, context, trailColorName, requestDraw) {
    this.#canvas = canvas;
    this.#renderer = new THREE.WebGLRenderer({ canvas, context });
    this.#renderer.setPixelRatio(Math.min(devicePixelRatio, 2));
    this.#renderer.setClearColor(getThemeColor("panel"));
    this.#renderer.autoClear = false;
    this.#renderer.clippingPlanes = [this.#ceilingPlane];

    this.#trail = createMarker(createGeometry([]), trailColorName);
    const staticObjects = [...Object.values(this.#map), ...WorldView.#createLights()];
    this.#scene.add(...staticObjects, this.#trail, this.#goal);
    this.#scene.fog = new THREE.Fog(getThemeColor("panel"));
    this.#overlay.add(this.#fly.group, this.#cue, ...WorldView.#createLights());

    this.#camera.up.set(0, 0, 1);
    this.#camera.position.set(0, -19, 21);
    this.#controls = new THREE.OrbitControls(this.#camera, canvas);
    const limits = { enablePan: false, minDistance: 5, maxDistance: 180, maxPolarAngle: 1.4 };
    Object.assign(this.#controls, limits);
    canvas.style.touchAction = "pan-y"; // so that a phone can still scroll the page
    this.#addListeners(requestDraw);
  }

  /** Returns whether higher floors were hidden in order to show the fly on its own floor. */
  draw({ trail, cue, goal }) {
    const pose = trail.at(-1);
    const position = new THREE.Vector3(...pose.slice(0, 3));
    const stepLengths = trail
      .slice(1)
      .map(([x, y], index) => Math.hypot(x - trail[index][0], y - trail[index][1]));
    this.#fly.setPose(pose, (2 * Math.PI * sum(stepLengths)) / GAIT_CYCLE_M);
    this.#cue.visible = cue !== null;
    this.#cue.position.copy(position);
    this.#cue.rotation.z = cue ?? 0;
    this.#goal.visible = Boolean(goal);
    if (goal) this.#goal.position.set(...goal);
    this.#trail.geometry.dispose();
    this.#trail.geometry = createTrailGeometry(trail);
    this.#moveCamera(position);
    const isClipped = isUnderFloor(pose) || this.#isOccludedByHigherFloor(position);
    this.#ceilingPlane.constant = isClipped ? position.z + HEADROOM_M : MAX_FLOOR_Z + 100;
    this.#render();
    return isClipped;
  }

  static #createLights() {
    const sky = new THREE.HemisphereLight(0xffffff, 0x555555, 1.5);
    const sun = new THREE.DirectionalLight(0xffffff, 1.7);
    sky.position.set(0, 0, 1);
    sun.position.set(-0.6, -0.7, 1);
    return [sky, sun];
  }

  #isOccludedByHigherFloor(position) {
    const direction = this.#camera.position.clone().sub(position).normalize();
    const { floor, borders, walls } = this.#map;
    const hits = new THREE.Raycaster(position, direction).intersectObjects([floor, borders, walls]);
    return hits.some(({ point }) => point.z > position.z + HEADROOM_M);
  }

  #moveCamera(position) {
    const target = this.#controls.target;
    this.#camera.position.add(position).sub(target);
    this.#camera.lookAt(target.copy(position));
    const distance = this.#camera.position.distanceTo(position);
    Object.assign(this.#scene.fog, { near: 1.1 * distance, far: 2.6 * distance });
  }

  #render() {
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    if (!this.#renderer.getSize(new THREE.Vector2()).equals({ x: width, y: height })) {
      this.#renderer.setSize(width, height, false);
      this.#camera.aspect = width / height;
      this.#camera.updateProjectionMatrix();
    }
    this.#renderer.clear();
    this.#renderer.render(this.#scene, this.#camera);
    this.#renderer.clearDepth();
    this.#renderer.render(this.#overlay, this.#camera);
  }

  #addListeners(requestDraw) {
    const canvas = this.#canvas;
    this.#controls.addEventListener("change", requestDraw);
    canvas.addEventListener("webglcontextrestored", requestDraw);
    new ResizeObserver(requestDraw).observe(canvas);
    let pointerDown;
    canvas.addEventListener("pointerdown", (event) => (pointerDown = event));
    canvas.addEventListener("click", (event) => {
      const distance = Math.hypot(event.x - pointerDown.x, event.y - pointerDown.y);
      if (distance <= DRAG_THRESHOLD_PX) this.#pickFloor(event);
    });
  }

  #pickFloor({ offsetX, offsetY }) {
    const { clientWidth, clientHeight } = this.#canvas;
    const pointer = { x: (2 * offsetX) / clientWidth - 1, y: 1 - (2 * offsetY) / clientHeight };
    const raycaster = new THREE.Raycaster();
    raycaster.setFromCamera(pointer, this.#camera);
    const hit = raycaster
      .intersectObject(this.#map.floor)
      .find(({ point }) => point.z <= this.#ceilingPlane.constant);
    if (hit) dispatchEvent(new CustomEvent("floorpick", { detail: hit.point.toArray() }));
  }
}
