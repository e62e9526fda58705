// Positions of the displayed cells in the 560 x 556 circuit diagram. The layout is not anatomical.
"use strict";

// `colorClass` is a class of panels.css. `rowRadii` are the circles that hold a ring's cells.
const RINGS = {
  EPG: {
    group: "EPG",
    title: "Heading",
    x: 140,
    y: 166,
    rowRadii: [73, 93],
    maxCellRadius: 5.5,
    colorClass: "heading",
  },
  FC2: {
    group: "FC2",
    title: "Goal direction",
    x: 420,
    y: 166,
    rowRadii: [68, 83, 98],
    maxCellRadius: 4.4,
    colorClass: "cue",
  },
};
const RING_RADII = [56, 110];
const WEDGE_ANGLE = Math.PI / 4; // of one glomerulus or column

const BAR_CHARTS = [
  { group: "PFL3", side: 1, minX: 20, maxX: 212, colorClass: "left", title: "PFL3 left" },
  { group: "PFL2", minX: 232, maxX: 328, colorClass: "other", title: "PFL2" },
  { group: "PFL3", side: -1, minX: 348, maxX: 540, colorClass: "right", title: "PFL3 right" },
];
const BAR_CHART_Y = { cells: 334, top: 346, bottom: 416, title: 436 };
const BALANCE = { x: 280, y: 496, halfWidth: 170, ticks: [0.05, 0.25, 1] };

const getRingPoint = (ring, angle, radius) => [
  ring.x + radius * Math.cos(angle),
  ring.y - radius * Math.sin(angle),
];

const CELLS = SCENE.brain.displayedCells.map((cell, index) => ({ ...cell, index }));
const findCells = (group, side) =>
  CELLS.filter((cell) => cell.group === group && cell.side === side);

/** Cells with the same preferred angle share a wedge, which points in that direction of the map. */
function layOutRing(ring) {
  const cellsByAngle = Map.groupBy(findCells(ring.group), (cell) => cell.angle);
  ring.wedges = [...cellsByAngle].map(([angle, cells]) => ({ angle, cells }));
  for (const wedge of ring.wedges) {
    const rowLength = Math.ceil(wedge.cells.length / ring.rowRadii.length);
    wedge.cells.forEach((cell, index) => {
      const offset = ((index % rowLength) + 0.5) / rowLength - 0.5;
      const rowRadius = ring.rowRadii.at(-1 - Math.floor(index / rowLength));
      const [x, y] = getRingPoint(ring, wedge.angle + 0.85 * WEDGE_ANGLE * offset, rowRadius);
      const radius = Math.min(ring.maxCellRadius, 21 / rowLength);
      Object.assign(cell, { x, y, radius, colorClass: ring.colorClass });
    });
  }
}

/** A row of cells, sorted by their column in the fan-shaped body. */
function layOutBarChart(chart) {
  const getColumn = (cell) => Number(cell.name.match(/_C(\d)/)?.[1] ?? 0);
  chart.cells = findCells(chart.group, chart.side).sort((a, b) => getColumn(a) - getColumn(b));
  chart.spacing = (chart.maxX - chart.minX) / chart.cells.length;
  chart.cells.forEach((cell, index) => {
    const x = chart.minX + (index + 0.5) * chart.spacing;
    const radius = Math.min(0.38 * chart.spacing, 6);
    Object.assign(cell, { x, y: BAR_CHART_Y.cells, radius, colorClass: chart.colorClass });
  });
}

Object.values(RINGS).forEach(layOutRing);
BAR_CHARTS.forEach(layOutBarChart);
Object.assign(findCells("DNa02", 1)[0], { x: 52, y: BALANCE.y, radius: 13, colorClass: "left" });
Object.assign(findCells("DNa02", -1)[0], { x: 508, y: BALANCE.y, radius: 13, colorClass: "right" });
