// The whole nervous system: one point for each soma, colored by its cell's rate.
// It writes pixels directly, which needs no GPU and takes about a millisecond for 140,000 points.
"use strict";

/** Maps a frame to one level (0 to 255) for each soma. Recordings do not store these. */
const somaLevelsByFrame = new WeakMap();

const SOMA_COLOR_STOPS = [
  [38, 50, 70],
  [58, 66, 128],
  [150, 72, 130],
  [240, 130, 80],
  [255, 250, 200],
];

/** 256 opaque RGBA pixels, interpolated between SOMA_COLOR_STOPS. */
function createSomaColormap() {
  const bytes = new Uint8ClampedArray(4 * 256).fill(255);
  for (let level = 0; level < 256; level++) {
    const position = (level / 256) * (SOMA_COLOR_STOPS.length - 1);
    const [from, to] = SOMA_COLOR_STOPS.slice(Math.floor(position));
    const color = from.map((value, channel) => value + (position % 1) * (to[channel] - value));
    bytes.set(color, 4 * level);
  }
  return new Uint32Array(bytes.buffer);
}

class NervousSystemView {
  #element;
  #canvas;
  #colormap = createSomaColormap();
  #coordinates = new Uint16Array(decodeBase64(SCENE.brain.somata.coordinates).buffer); // x, y, ...
  #pixelIndices = new Uint32Array(SCENE.brain.somata.count);
  #image = null;
  #frame;

  constructor(element) {
    this.#element = element;
    this.#canvas = $("canvas", element);
    const stops = SOMA_COLOR_STOPS.map((color) => `rgb(${color})`);
    $(".colorbar", element).style.background = `linear-gradient(to right, ${stops})`;
    new ResizeObserver(() => this.#resize()).observe(this.#canvas);
  }

  draw(frame) {
    this.#frame = frame;
    if (!this.#image) return;
    const levels = somaLevelsByFrame.get(frame);
    $(".unavailable", this.#element).hidden = !frame || Boolean(levels);
    const context = this.#canvas.getContext("2d");
    this.#drawSomata(levels ?? new Uint8Array(this.#pixelIndices.length));
    context.putImageData(this.#image, 0, 0);
    this.#markSteeringCells(context);
  }

  /** Fit the somata to the canvas, which has no size while the view is hidden. */
  #resize() {
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    this.#image = width && height ? new ImageData(width, height) : null;
    if (!this.#image) return;
    Object.assign(this.#canvas, { width, height });
    const [extentX, extentY] = SCENE.brain.somata.extent;
    const scale = Math.min((width - 1) / extentX, (height - 1) / extentY);
    const left = (width - scale * extentX) / 2;
    const top = (height - scale * extentY) / 2;
    for (let soma = 0; soma < this.#pixelIndices.length; soma++) {
      const column = Math.floor(left + scale * this.#coordinates[2 * soma]);
      const row = Math.floor(top + scale * this.#coordinates[2 * soma + 1]);
      this.#pixelIndices[soma] = row * width + column;
    }
    this.draw(this.#frame);
  }

  /** A maximum intensity projection: each pixel shows its most active soma. */
  #drawSomata(levels) {
    const pixels = new Uint32Array(this.#image.data.buffer);
    const pixelLevels = new Uint8Array(pixels.length);
    for (let soma = 0; soma < levels.length; soma++) {
      const pixel = this.#pixelIndices[soma];
      if (levels[soma] >= pixelLevels[pixel]) {
        pixelLevels[pixel] = levels[soma];
        pixels[pixel] = this.#colormap[levels[soma]];
      }
    }
  }

  #markSteeringCells(context) {
    const { width } = this.#canvas;
    const cells = CELLS.filter((cell) => cell.somaIndex !== null);
    const groups = [...Map.groupBy(cells, (cell) => cell.colorClass)];
    groups.sort(([, a], [, b]) => b.length - a.length); // so that small groups are drawn on top
    for (const [colorClass, group] of groups) {
      context.strokeStyle = getThemeColor(colorClass);
      context.beginPath();
      for (const { somaIndex } of group) {
        const x = (this.#pixelIndices[somaIndex] % width) + 0.5;
        const y = Math.floor(this.#pixelIndices[somaIndex] / width) + 0.5;
        context.moveTo(x + 2, y);
        context.arc(x, y, 2, 0, 2 * Math.PI);
      }
      context.stroke();
    }
  }
}
