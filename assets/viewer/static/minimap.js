// The top-down map, with each track's trail. Units are metres, and SVG's y is the map's -y.
"use strict";

const HEIGHT_LEVELS = 12;

const formatPath = (points) => `M${points.map(([x, y]) => `${x.toFixed(2)} ${(-y).toFixed(2)}`)}`;

/** Split `poses` into runs {isUnder, poses} that lie under another floor or in the open. */
function splitTrail(poses) {
  const runs = [];
  for (const pose of poses) {
    const run = runs.at(-1);
    const isUnder = isUnderFloor(pose);
    run?.poses.push(pose);
    if (run?.isUnder !== isUnder) runs.push({ isUnder, poses: [pose] });
  }
  return runs;
}

class Minimap {
  #markers = $("#minimap .markers");
  #markerScale; // 1 % of the map's size, so that markers look the same on any map

  constructor() {
    const corners = [...SCENE.map.floors, ...SCENE.map.unreachable].flat();
    const [west, east] = getExtent(corners, 0);
    const [south, north] = getExtent(corners, 1);
    this.#markerScale = Math.max(east - west, north - south) / 100;
    const margin = 3 * this.#markerScale;
    const viewBox = [
      west - margin,
      -north - margin,
      east - west + 2 * margin,
      north - south + 4 * margin,
    ];
    const floors = $("#minimap .floors");
    for (const layer of [floors, this.#markers]) layer.setAttribute("viewBox", viewBox.join(" "));
    this.#drawFloors(floors);
    this.#drawLabels(floors, west, south - 2 * margin);
  }

  /** The map's [x, y] under a pointer event. */
  getPointerPosition({ clientX, clientY }) {
    const screenToMap = this.#markers.getScreenCTM().inverse();
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(screenToMap);
    return [x, -y];
  }

  /** `states` has one {trail, goal} for each track. */
  draw(states) {
    this.#markers.replaceChildren();
    for (const [x, y] of states.map((state) => state.goal).filter(Boolean)) {
      const circle = { cx: x, cy: -y, r: SCENE.agent.goalRadius };
      appendSvg(this.#markers, "circle", { class: "goal", ...circle });
    }
    for (const [index, { trail }] of [...states.entries()].reverse()) {
      this.#drawTrail(appendSvg(this.#markers, "g", { class: `track-${index}` }), trail);
    }
  }

  #drawTrail(group, trail) {
    const getClass = (name, isUnder) => (isUnder ? `${name} under-floor` : name);
    const runs = splitTrail(trail);
    for (const { isUnder, poses } of runs) {
      appendSvg(group, "path", { class: getClass("trail", isUnder), d: formatPath(poses) });
    }
    const [startX, startY] = trail[0];
    appendSvg(group, "circle", { class: "start", cx: startX, cy: -startY, r: this.#markerScale });
    const [x, y, , heading] = trail.at(-1);
    appendSvg(group, "path", {
      class: getClass("agent", runs.at(-1).isUnder),
      d: "M3 0L-2 2L-1 0L-2 -2z",
      transform: `translate(${x} ${-y}) rotate(${-toDegrees(heading)}) scale(${this.#markerScale})`,
    });
  }

  /** Draws from the lowest level upwards, so that a floor hides the one below it. */
  #drawFloors(svg) {
    const getLevel = (points) =>
      Math.round(HEIGHT_LEVELS * normalizeHeight(mean(getExtent(points, 2))));
    const formatShapes = (shapes = []) => shapes.map(formatPath).join("");
    const floors = Object.groupBy(SCENE.map.floors, getLevel);
    const boundaries = Object.groupBy(SCENE.map.boundaries, getLevel);
    appendSvg(svg, "path", { class: "unreachable", d: formatShapes(SCENE.map.unreachable) });
    for (let level = 0; level <= HEIGHT_LEVELS; level++) {
      const color = `hsl(215 16% ${22 + 2 * level}%)`;
      const d = formatShapes(floors[level]);
      appendSvg(svg, "path", { class: "floor", d, fill: color, stroke: color });
      appendSvg(svg, "path", { class: "boundary", d: formatShapes(boundaries[level]) });
    }
  }

  #drawLabels(svg, west, south) {
    const labels = appendSvg(svg, "g", { "font-size": 3.4 * this.#markerScale });
    for (const [name, [x, y]] of Object.entries(SCENE.map.landmarks)) {
      if (/spawn|site/i.test(name)) {
        appendSvg(labels, "text", { class: "landmark", x, y: -y, dy: "-0.9em" }, name);
      }
    }
    appendSvg(labels, "path", { class: "boundary", d: `M${west} ${-south}h10` });
    const legend = { class: "legend", x: west + 10, y: -south, dx: "0.5em", dy: "0.35em" };
    appendSvg(labels, "text", legend, "10 m; higher floors are lighter");
  }
}
