// Height queries on the map's floor triangles. Lengths are metres.
"use strict";

const SAME_FLOOR_TOLERANCE_M = 0.5;
const HEADROOM_M = 1.7; // a floor that is higher than this above the fly is a ceiling

function getExtent(points, axis) {
  const values = points.map((point) => point[axis]).sort((a, b) => a - b);
  return [values[0], values.at(-1)];
}

const [MIN_FLOOR_Z, MAX_FLOOR_Z] = getExtent(SCENE.map.floors.flat(), 2);

/** 0 on the lowest floor and 1 on the highest. */
const normalizeHeight = (z) =>
  clamp((z - MIN_FLOOR_Z) / Math.max(MAX_FLOOR_Z - MIN_FLOOR_Z, 1), 0, 1);

/** The heights at which `triangles` cover [x, y], highest first. */
function findFloorHeights(triangles, [x, y]) {
  const cross = (from, to) => (from[0] - x) * (to[1] - y) - (from[1] - y) * (to[0] - x);
  const heights = [];
  for (const [a, b, c] of triangles) {
    const u = cross(b, c);
    const v = cross(c, a);
    const w = cross(a, b);
    if (Math.min(u, v, w) >= 0 && u + v + w > 1e-6) {
      heights.push((u * a[2] + v * b[2] + w * c[2]) / (u + v + w));
    }
  }
  heights.sort((a, b) => b - a);
  return heights.filter(
    (height, index) => index === 0 || heights[index - 1] - height > SAME_FLOOR_TOLERANCE_M,
  );
}

const underFloorCache = new WeakMap();

/** Whether another floor, such as a bridge, lies above `pose`. */
function isUnderFloor(pose) {
  if (!underFloorCache.has(pose)) {
    underFloorCache.set(pose, findFloorHeights(SCENE.map.floors, pose)[0] > pose[2] + HEADROOM_M);
  }
  return underFloorCache.get(pose);
}
