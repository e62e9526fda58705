// 3D meshes: the map, and the markers on its floor.
"use strict";

const DISPLAY_WALL_HEIGHT_M = 1.5; // at full height, walls would hide the fly
const TILE_SIZE_M = 2;
const MARKER_OFFSET_M = 0.12; // above the floor, against z-fighting

const triangulateQuad = ([a, b, c, d]) => [
  [a, b, c],
  [a, c, d],
];

function createGeometry(shapes) {
  const positions = new THREE.Float32BufferAttribute(shapes.flat(2), 3);
  return new THREE.BufferGeometry().setAttribute("position", positions);
}

function createShadedMesh(triangles, getVertexColor, materialOptions = {}) {
  const geometry = createGeometry(triangles);
  const vertices = triangles.flat();
  const colors = vertices.flatMap((vertex, index) => getVertexColor(vertex, index).toArray());
  const uv = vertices.flatMap(([x, y]) => [x / TILE_SIZE_M, y / TILE_SIZE_M]);
  geometry.setAttribute("color", new THREE.Float32BufferAttribute(colors, 3));
  geometry.setAttribute("uv", new THREE.Float32BufferAttribute(uv, 2));
  geometry.computeVertexNormals();
  const options = { vertexColors: true, side: THREE.DoubleSide, ...materialOptions };
  return new THREE.Mesh(geometry, new THREE.MeshLambertMaterial(options));
}

function createTileTexture() {
  const canvas = createElement("canvas", { width: 64, height: 64 });
  const context = canvas.getContext("2d");
  context.fillStyle = "#d4d4d4";
  context.fillRect(0, 0, 64, 64);
  context.fillStyle = "#fff";
  context.fillRect(1, 1, 63, 63);
  const wrapping = THREE.RepeatWrapping;
  return Object.assign(new THREE.CanvasTexture(canvas), { wrapS: wrapping, wrapT: wrapping });
}

/** {floor, borders, walls, wallOutlines}. A border joins the floor's boundary to its wall. */
function createMapMeshes() {
  const { floors, boundaries, walls } = SCENE.map;
  const translateZ = ([x, y, z], offset) => [x, y, z + offset];
  const lowColor = new THREE.Color(0x7f8794);
  const highColor = new THREE.Color(0xb3b3ad);
  const getFloorColor = ([, , z]) => lowColor.clone().lerp(highColor, normalizeHeight(z));
  // Borders lie 5 cm lower, against z-fighting where they overlap a floor.
  const borderQuads = boundaries.map(([start, end], index) =>
    [...walls[index], end, start].map((vertex) => translateZ(vertex, -0.05)),
  );
  const wallQuads = walls.map(([start, end]) => [
    start,
    end,
    translateZ(end, DISPLAY_WALL_HEIGHT_M),
    translateZ(start, DISPLAY_WALL_HEIGHT_M),
  ]);
  const bottom = new THREE.Color(0x6d5c45);
  const top = new THREE.Color(0xd8bf94);
  const wallColors = triangulateQuad([bottom, bottom, top, top]).flat();
  return {
    floor: createShadedMesh(floors, getFloorColor, { map: createTileTexture() }),
    borders: createShadedMesh(borderQuads.flatMap(triangulateQuad), (vertex) =>
      getFloorColor(vertex).multiplyScalar(0.7),
    ),
    walls: createShadedMesh(
      wallQuads.flatMap(triangulateQuad),
      (vertex, index) => wallColors[index % wallColors.length],
    ),
    wallOutlines: new THREE.LineSegments(
      createGeometry(wallQuads.map((quad) => quad.slice(2))),
      new THREE.LineBasicMaterial({ color: 0xf1e2c2 }),
    ),
  };
}

function createMarker(geometry, colorName, opacity = 1) {
  const appearance = { color: getThemeColor(colorName), side: THREE.DoubleSide, fog: false };
  const blending = { opacity, transparent: opacity < 1, depthWrite: opacity === 1 };
  return new THREE.Mesh(geometry, new THREE.MeshBasicMaterial({ ...appearance, ...blending }));
}

/** A ring with the goal's radius, and a beam that is visible over the walls. */
function createGoalMarker() {
  const radius = SCENE.agent.goalRadius;
  const createRing = (innerRadius) =>
    new THREE.RingGeometry(innerRadius, radius, 40).translate(0, 0, MARKER_OFFSET_M);
  const beam = new THREE.CylinderGeometry(0.09, 0.09, 7, 8)
    .rotateX(Math.PI / 2)
    .translate(0, 0, 3.5);
  return new THREE.Group().add(
    createMarker(createRing(radius - 0.2), "goal"),
    createMarker(createRing(0), "goal", 0.25),
    createMarker(beam, "goal", 0.8),
  );
}

/** An arrow along +x that starts just ahead of the fly. */
function createCueArrow() {
  const shaft = [
    [1.4, -0.1, 0],
    [3, -0.1, 0],
    [3, 0.1, 0],
    [1.4, 0.1, 0],
  ];
  const head = [
    [2.9, -0.4, 0],
    [3.8, 0, 0],
    [2.9, 0.4, 0],
  ];
  const geometry = createGeometry([...triangulateQuad(shaft), head]);
  return createMarker(geometry.translate(0, 0, MARKER_OFFSET_M), "cue");
}

function createTrailGeometry(poses) {
  const offsetSideways = ([x, y, z, heading], side) => [
    x - 0.13 * side * Math.sin(heading),
    y + 0.13 * side * Math.cos(heading),
    z + MARKER_OFFSET_M,
  ];
  const quads = poses
    .slice(1)
    .map((to, index) => [
      offsetSideways(poses[index], 1),
      offsetSideways(poses[index], -1),
      offsetSideways(to, -1),
      offsetSideways(to, 1),
    ]);
  return createGeometry(quads.flatMap(triangulateQuad));
}
