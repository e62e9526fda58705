// The panels of one track: the 3D view, the depth image and the brain.
"use strict";

/** `depth` has one byte for each pixel, in base64. Without it the canvas is blank. */
function drawDepthImage(canvas, depth = "") {
  const { width, height } = SCENE.camera;
  const image = new ImageData(width, height);
  decodeBase64(depth).forEach((gray, pixel) => image.data.set([gray, gray, gray, 255], 4 * pixel));
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(image, 0, 0);
}

function formatOutcome({ ending, duration_s, lesions }) {
  const outcome = ending === "success" ? "Goal reached in" : "Timed out after";
  const intervals = lesions.map(
    ({ type, start_s, end_s }) =>
      `${type} was silenced from ${start_s.toFixed(1)} to ${end_s.toFixed(1)} s`,
  );
  return [`${outcome} ${duration_s.toFixed(1)} s`, ...intervals, "terminal frame"].join(" · ");
}

class TrackPanel {
  element = $("#tracks").appendChild(cloneTemplate("#track"));
  #circuit = new CircuitView($(".circuit", this.element));
  #nervousSystem = SCENE.brain.somata && new NervousSystemView($(".nervous-system", this.element));
  #world;

  constructor(trackIndex, requestDraw) {
    this.element.classList.add(`track-${trackIndex}`);
    this.#world = WorldView.create($(".view", this.element), `track-${trackIndex}`, requestDraw);
    this.element.classList.toggle("no-webgl", !this.#world);
  }

  /** Draw what is interpolated between frames. `state` is null if there is no fly to show. */
  drawWorld(state) {
    $(".view", this.element).hidden = !state;
    $(".cutaway", this.element).hidden = !(state && this.#world?.draw(state));
  }

  /** Draw the last of `frames`, or show `prompt` if there is none. */
  drawFrame(version, frames, peaks, prompt) {
    const findElement = (selector) => $(selector, this.element);
    const frame = frames.at(-1);
    const silenced = frame && !frame.ending ? frame.silenced : [];
    setText(findElement(".version"), version.toUpperCase());
    setText(findElement(".method"), SCENE.versions[version]);
    setText(findElement(".lesion"), silenced.length ? `${silenced.join(", ")} silenced` : "");
    setText(findElement(".ending"), frame?.ending ? formatOutcome(summarizeFrames(frames)) : "");
    setText(findElement(".prompt"), frame ? "" : prompt);
    findElement(".ending").dataset.ending = frame?.ending;
    findElement(".depth").hidden = !frame;
    drawDepthImage(findElement(".depth canvas"), frame?.depth);
    this.#circuit.draw(frame?.rates ?? [], peaks);
    this.#nervousSystem?.draw(frame);
  }
}
