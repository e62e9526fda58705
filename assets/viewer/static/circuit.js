// The circuit diagram: rings for EPG and FC2, bar charts for PFL, and PFL3's left-right balance.
// A cell's `level` is its activity divided by its group's peak, from 0 to 1.
"use strict";

const MIN_PEAK_ACTIVITY = 1e-4; // keeps a silent group dark

const getActivity = (cell, rates) => (rates[cell.index] ?? 0) * (cell.scale ?? 1);

const getMeanLevel = (cells, levels) => mean(cells.map((cell) => levels[cell.index]));

/** The angle of a ring's population vector in radians, or null if the vector is negligible. */
function computeBumpAngle(ring, levels) {
  const project = (basis) =>
    sum(ring.wedges.map(({ cells, angle }) => getMeanLevel(cells, levels) * basis(angle)));
  const x = project(Math.cos);
  const y = project(Math.sin);
  return Math.hypot(x, y) > 0.1 ? Math.atan2(y, x) : null;
}

/** Each group's highest activity over the frames of a walk. */
class PeakTracker {
  #peaks = {};
  #includedFrames = new WeakSet();

  includeFrames(frames) {
    for (const frame of frames.filter((frame) => !this.#includedFrames.has(frame))) {
      this.#includedFrames.add(frame);
      for (const cell of CELLS) {
        this.#peaks[cell.group] = Math.max(this.getPeak(cell), getActivity(cell, frame.rates));
      }
    }
  }

  getPeak(cell) {
    return this.#peaks[cell.group] ?? MIN_PEAK_ACTIVITY;
  }
}

class CircuitView {
  #svg;
  #updaters = []; // functions of the cells' levels

  constructor(svg) {
    this.#svg = svg;
    this.#addEdges();
    Object.values(RINGS).forEach((ring) => this.#addRing(ring));
    BAR_CHARTS.forEach((chart) => this.#addBarChart(chart));
    this.#addBalance();
    CELLS.forEach((cell) => this.#addCell(cell));
  }

  draw(rates, peaks) {
    const levels = CELLS.map((cell) => getActivity(cell, rates) / peaks.getPeak(cell));
    for (const update of this.#updaters) update(levels);
  }

  #addElement(tag, attributes, text) {
    return appendSvg(this.#svg, tag, attributes, text);
  }

  /** Add the edges within `ring`, curved towards its center, or without `ring` all other edges. */
  #addEdges(ring) {
    for (const [presynaptic, postsynaptic] of SCENE.brain.displayedEdges) {
      const from = CELLS[presynaptic];
      const to = CELLS[postsynaptic];
      if (ring !== (from.group === to.group ? RINGS[from.group] : undefined)) continue;
      const middleY = (from.y + to.y) / 2;
      const curve = ring ? `Q${ring.x} ${ring.y}` : `C${from.x} ${middleY} ${to.x} ${middleY}`;
      const d = `M${from.x} ${from.y}${curve} ${to.x} ${to.y}`;
      const edge = this.#addElement("path", { class: `edge ${from.colorClass}`, d });
      this.#updaters.push((levels) =>
        edge.setAttribute("stroke-opacity", 0.07 + 0.3 * levels[presynaptic]),
      );
    }
  }

  #addCell(cell) {
    const geometry = { cx: cell.x, cy: cell.y, r: cell.radius };
    const circle = this.#addElement("circle", { class: `cell ${cell.colorClass}`, ...geometry });
    appendSvg(circle, "title", {}, `${cell.name}, body ID ${cell.bodyId}`);
    this.#updaters.push((levels) =>
      circle.style.setProperty("--level", levels[cell.index].toFixed(2)),
    );
    if (cell.group === "DNa02") {
      this.#addElement("text", { class: "note", x: cell.x, y: cell.y + 32 }, "DNa02");
    }
  }

  #addRing(ring) {
    const { x, y, group, colorClass } = ring;
    const [inner, outer] = RING_RADII;
    this.#addElement(
      "text",
      { class: `title ${colorClass}`, x, y: 24 },
      `${ring.title} · ${group}`,
    );
    const label = this.#addElement("text", { class: `note bump-${group}`, x, y: 43 });
    this.#addElement("circle", { class: "ring-background", cx: x, cy: y, r: outer });
    for (const { angle, cells } of ring.wedges) {
      const start = angle - 0.485 * WEDGE_ANGLE;
      const end = angle + 0.485 * WEDGE_ANGLE;
      const d =
        `M${getRingPoint(ring, start, outer)}` +
        `A${outer} ${outer} 0 0 0 ${getRingPoint(ring, end, outer)}` +
        `L${getRingPoint(ring, end, inner)}` +
        `A${inner} ${inner} 0 0 1 ${getRingPoint(ring, start, inner)}z`;
      const wedge = this.#addElement("path", { class: `wedge ${colorClass}`, d });
      this.#updaters.push((levels) =>
        wedge.setAttribute("fill-opacity", 0.07 + 0.7 * getMeanLevel(cells, levels)),
      );
    }
    this.#addEdges(ring);
    // The heading's arrow is repeated under the goal's, so that the heading error is visible.
    if (ring === RINGS.FC2) this.#addArrow(ring, RINGS.EPG, "outline");
    this.#addArrow(ring, ring, "");
    this.#updaters.push((levels) => {
      const angle = computeBumpAngle(ring, levels);
      label.textContent =
        angle === null ? "no bump" : `bump at ${Math.round(toDegrees(angle) + 360) % 360}°`;
    });
  }

  /** Add an arrow at {x, y} for the population vector of `ring`. */
  #addArrow({ x, y }, ring, className) {
    const d = "M0 -3H34V-9L52 0L34 9V3H0A3 3 0 0 1 0 -3z";
    const arrow = this.#addElement("path", { class: `arrow ${ring.colorClass} ${className}`, d });
    this.#updaters.push((levels) => {
      const angle = computeBumpAngle(ring, levels);
      const transform = `translate(${x} ${y}) rotate(${-toDegrees(angle ?? 0)})`;
      setAttributes(arrow, { transform, visibility: angle === null ? "hidden" : "visible" });
    });
  }

  #addBarChart({ minX, maxX, spacing, cells, colorClass, title }) {
    const { top, bottom } = BAR_CHART_Y;
    const box = { x: minX, y: top, width: maxX - minX, height: bottom - top, rx: 3 };
    this.#addElement("rect", { class: "bar-background", ...box });
    const titlePosition = { x: (minX + maxX) / 2, y: BAR_CHART_Y.title };
    this.#addElement("text", { class: `title ${colorClass}`, ...titlePosition }, title);
    for (const cell of cells) {
      const width = 0.8 * spacing;
      const x = cell.x - width / 2;
      const bar = this.#addElement("rect", { class: `bar ${colorClass}`, x, width });
      this.#updaters.push((levels) => {
        const height = box.height * levels[cell.index];
        setAttributes(bar, { y: bottom - height, height });
      });
    }
  }

  /**
   * Add (left - right) / (left + right) as a bar that grows towards the stronger side. The scale is
   * a square root, because a fly on course stays within a few percent.
   */
  #addBalance() {
    const { x, y, halfWidth, ticks } = BALANCE;
    const getBarLength = (balance) => halfWidth * Math.sqrt(Math.abs(balance));
    const row = { y: y - 13, height: 26, rx: 3 };
    const background = { x: x - halfWidth, width: 2 * halfWidth, ...row };
    this.#addElement("rect", { class: "bar-background", ...background });
    const bar = this.#addElement("rect", row);
    this.#addElement("path", { class: "zero", d: `M${x} ${y - 13}v26` });
    const label = this.#addElement("text", { class: "title balance", x, y: y - 26 });
    for (const tick of [0, ...ticks, ...ticks.map((tick) => -tick)]) {
      const tickX = x + Math.sign(tick) * getBarLength(tick);
      this.#addElement("path", { class: "zero", d: `M${tickX} ${y + 13}v4` });
      this.#addElement("text", { class: "note", x: tickX, y: y + 32 }, 100 * Math.abs(tick));
    }
    this.#addElement("text", { class: "note", x, y: y + 50 }, "% of both sides’ activity");
    const leftCells = findCells("PFL3", 1);
    const rightCells = findCells("PFL3", -1);
    this.#updaters.push((levels) => {
      const left = getMeanLevel(leftCells, levels);
      const right = getMeanLevel(rightCells, levels);
      const balance = left + right > 0.001 ? (left - right) / (left + right) : 0;
      const width = getBarLength(balance);
      const side = balance > 0 ? { class: "bar left", x: x - width } : { class: "bar right", x };
      setAttributes(bar, { width, ...side });
      label.textContent = `PFL3 left − right: ${formatSigned(100 * balance, 0)} %`;
    });
  }
}
