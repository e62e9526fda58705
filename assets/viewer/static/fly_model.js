// An illustrative fly, far larger than life. It faces +x, and z is up.
"use strict";

class FlyModel {
  group = new THREE.Group();
  #legs = [];

  constructor() {
    this.#addEllipsoid(0x9a6a30, [0.1, 0, 0.62], [0.42, 0.32, 0.32]); // thorax
    this.#addEllipsoid(0xb98544, [0.62, 0, 0.64], [0.19, 0.26, 0.21]); // head
    this.#addEllipsoid(0xcf9c50, [-0.6, 0, 0.55], [0.52, 0.3, 0.27]); // abdomen
    for (const [x, radius] of [
      [-0.52, 0.305],
      [-0.74, 0.295],
      [-0.96, 0.23],
    ]) {
      this.#addEllipsoid(0x35220f, [x, 0, 0.55], [0.11, radius + 0.01, 0.92 * radius]); // abdominal stripes
    }
    for (const side of [1, -1]) {
      this.#addEllipsoid(0xd0261c, [0.67, 0.19 * side, 0.69], [0.15, 0.13, 0.17]); // eye
      const wing = this.#addEllipsoid(0xe6f1ff, [-0.68, 0.33 * side, 0.92], [0.75, 0.24, 0.01]);
      wing.rotation.z = -0.3 * side;
      Object.assign(wing.material, { transparent: true, opacity: 0.55 });
      for (const pair of [0, 1, 2]) this.#addLeg(side, pair);
    }
    this.group.scale.setScalar(1.3);
  }

  /** Two sets of three legs swing alternately with `phase` (radians), as in a fly's tripod gait. */
  setPose([x, y, z, heading], phase) {
    this.group.position.set(x, y, z);
    this.group.rotation.z = heading;
    for (const { hip, restAngle, tripod } of this.#legs) {
      hip.rotation.z = restAngle + 0.3 * tripod * Math.sin(phase);
    }
  }

  #addEllipsoid(color, center, radii) {
    const material = new THREE.MeshLambertMaterial({ color });
    const ellipsoid = new THREE.Mesh(new THREE.SphereGeometry(1, 16, 10), material);
    ellipsoid.position.set(...center);
    ellipsoid.scale.set(...radii);
    this.group.add(ellipsoid);
    return ellipsoid;
  }

  #addLeg(side, pair) {
    const hip = new THREE.Group();
    hip.position.set(0.3 - 0.2 * pair, 0.15 * side, 0);
    const joints = [
      [0, 0, 0.45],
      [0.45, 0, 0.62],
      [0.75, 0, 0.1],
      [0.98, 0, 0.02],
    ];
    for (let joint = 1; joint < joints.length; joint++) {
      const from = new THREE.Vector3(...joints[joint - 1]);
      const to = new THREE.Vector3(...joints[joint]);
      const geometry = new THREE.CylinderGeometry(0.028, 0.04, from.distanceTo(to), 5);
      const limb = new THREE.Mesh(geometry, new THREE.MeshLambertMaterial({ color: 0x3a2814 }));
      limb.position.lerpVectors(from, to, 0.5);
      limb.quaternion.setFromUnitVectors(new THREE.Vector3(0, 1, 0), to.sub(from).normalize());
      hip.add(limb);
    }
    this.group.add(hip);
    this.#legs.push({ hip, restAngle: side * (0.75 + 0.85 * pair), tripod: pair === 1 ? -1 : 1 });
  }
}
