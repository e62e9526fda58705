// Time series of the cue, turn and speed, with one line for each track. Left is positive.
"use strict";

const TRACES = [
  {
    name: "Cue − heading",
    ranges: [45, 90, 180].map((limit) => [-limit, limit]),
    formatValue: (value) => `${formatSigned(value, 0)}°`,
    getValue: ({ cue, pose }) => (cue === null ? null : toDegrees(wrapAngle(cue - pose[3]))),
  },
  {
    name: "Turn command",
    ranges: [[-SCENE.agent.maxTurn, SCENE.agent.maxTurn]],
    formatValue: (value) => `${formatSigned(value, 1)} rad/s`,
    getValue: (frame) => frame.turn,
  },
  {
    name: "Speed command",
    ranges: [[0, SCENE.agent.maxSpeed]],
    formatValue: (value) => `${value.toFixed(1)} m/s`,
    getValue: (frame) => frame.speed,
  },
];
const TIME_AXIS_STEP_S = 10; // the axis grows in steps, so that a live plot is not always rescaling

class TracePlot {
  #trace;
  #figure = $("#traces").appendChild(cloneTemplate("#trace"));

  constructor(trace) {
    this.#trace = trace;
    $(".name", this.#figure).textContent = trace.name;
  }

  draw(tracks, frameIndex, lastIndex) {
    const { ranges, getValue, formatValue } = this.#trace;
    const stepCount = Math.max(1, Math.ceil(getFrameTime(lastIndex) / TIME_AXIS_STEP_S));
    const durationS = TIME_AXIS_STEP_S * stepCount;
    const series = tracks.map(({ frames }) => frames.map(getValue));
    const containsAll = ([low, high]) =>
      series.flat().every((value) => value === null || (low <= value && value <= high));
    const [low, high] = ranges.find(containsAll) ?? ranges.at(-1);
    const scaleX = (index) => getFrameTime(index) / durationS;
    const scaleY = (value) => (high - value) / (high - low);

    const svg = $("svg", this.#figure);
    svg.replaceChildren();
    appendSvg(svg, "path", { class: "zero", d: `M0 ${scaleY(0)}H1` });
    for (const [trackIndex, { frames }] of [...tracks.entries()].reverse()) {
      const segments = series[trackIndex].map((value, index, values) => {
        const command = (values[index - 1] ?? null) === null ? "M" : "L";
        return value === null ? "" : `${command}${scaleX(index)} ${scaleY(value)}`;
      });
      appendSvg(svg, "path", { class: `line track-${trackIndex}`, d: segments.join("") });
      if (frames.at(-1).ending) {
        const d = `M${scaleX(frames.length - 1)} 0V1`;
        appendSvg(svg, "path", { class: `terminal track-${trackIndex}`, d });
      }
    }
    appendSvg(svg, "path", { class: "playhead", d: `M${scaleX(frameIndex)} 0V1` });
    setText($(".low", this.#figure), formatValue(low));
    setText($(".high", this.#figure), formatValue(high));
    setText($(".end", this.#figure), `${durationS} s`);
    const labels = tracks.map(({ frames }, trackIndex) => {
      const value = getValue(getFrame(frames, frameIndex));
      const textContent = value === null ? "none" : formatValue(value);
      return createElement("b", { className: `track-${trackIndex}`, textContent });
    });
    $(".values", this.#figure).replaceChildren(...labels);
  }
}
