// The viewer that the lab and the showcase share. A walk has one track, {policy, frames}, for each
// version.
"use strict";

class Viewer {
  tracks = [];
  isLive = false; // the tracks are computed for this page
  isStalled = false; // the server has stopped responding
  minimap = new Minimap();
  player = new Player(() => this.#handlePlayheadMove());
  onPlayheadMove = () => {};
  onFrameDrawn = () => {};

  #panels = [];
  #tracePlots = TRACES.map((trace) => new TracePlot(trace));
  #peaks = new PeakTracker();
  #placeholder = null; // {versions, prompt, pose}, shown while there are no tracks
  #furthestIndex = 0;
  #drawKeys = {}; // for each layer, the values that it was last drawn from
  #isDrawRequested = false;

  constructor() {
    bindPlaybackKeys(this.player);
  }

  /** Clear the tracks and show `prompt`, with the fly at `pose` if there is one. */
  showPlaceholder(versions, prompt, pose = null) {
    this.#placeholder = { versions, prompt, pose };
    this.showTracks([], this.isLive);
  }

  /** Play `tracks` from the start. Call `player.handleFramesChanged` when live tracks grow. */
  showTracks(tracks, isLive) {
    this.tracks = tracks;
    this.isLive = isLive;
    this.#peaks = new PeakTracker();
    this.player.load(tracks, isLive && tracks.length > 0);
    this.resetHistory();
    this.player.play();
  }

  /** Make the playhead's frame the newest one, and redraw it. */
  resetHistory() {
    this.#furthestIndex = this.player.frameIndex;
    this.#drawKeys = {};
    this.requestDraw();
  }

  /** Draw once before the next repaint. */
  requestDraw() {
    if (this.#isDrawRequested) return;
    this.#isDrawRequested = true;
    requestAnimationFrame(() => {
      this.#isDrawRequested = false;
      this.#draw();
    });
  }

  #handlePlayheadMove() {
    this.#furthestIndex = Math.max(this.#furthestIndex, this.player.frameIndex);
    this.onPlayheadMove();
    this.requestDraw();
  }

  #draw() {
    const { tracks, player } = this;
    const { frameIndex, lastIndex, displayPosition } = player;
    const versions = tracks.length
      ? tracks.map((track) => track.policy.version)
      : this.#placeholder.versions;
    const panels = this.#ensurePanels(versions.length);
    player.drawControls();
    this.#drawMode();

    if (this.#updateDrawKey("frame", frameIndex)) {
      tracks.forEach((track) => this.#peaks.includeFrames(track.frames));
      panels.forEach((panel, index) => {
        const frames = tracks[index]?.frames.slice(0, frameIndex + 1) ?? [];
        panel.drawFrame(versions[index], frames, this.#peaks, this.#placeholder?.prompt);
      });
      this.onFrameDrawn();
    }
    if (this.#updateDrawKey("traces", frameIndex, lastIndex)) {
      this.#tracePlots.forEach((plot) => plot.draw(tracks, frameIndex, lastIndex));
    }
    if (this.#updateDrawKey("world", displayPosition)) {
      const states = panels.map((panel, index) => this.#getWorldState(index, displayPosition));
      panels.forEach((panel, index) => panel.drawWorld(states[index]));
      this.minimap.draw(states.filter(Boolean));
    }
  }

  #drawMode() {
    let mode = "Replay";
    if (this.isStalled) mode = "Stalled";
    else if (this.isLive && this.player.frameIndex >= this.#furthestIndex) mode = "Live";
    setText($("#mode"), mode);
    $("#mode").className = mode.toLowerCase();
  }

  /** {trail, cue, goal} of a track at `position`, or null if there is no fly to show. */
  #getWorldState(trackIndex, position) {
    if (!this.tracks.length) {
      const { pose } = this.#placeholder;
      return pose && { trail: [pose], cue: null, goal: null };
    }
    const { frames } = this.tracks[trackIndex];
    const { cue, goal } = getFrame(frames, position);
    return { trail: getTrail(frames, position), cue, goal };
  }

  /** Store the `values` that `layer` depends on, and return whether they have changed. */
  #updateDrawKey(layer, ...values) {
    const previousKey = this.#drawKeys[layer];
    this.#drawKeys[layer] = String(values);
    return this.#drawKeys[layer] !== previousKey;
  }

  /** Panels are reused for later walks, because a browser allows few WebGL contexts. */
  #ensurePanels(count) {
    const redrawWorld = () => {
      delete this.#drawKeys.world;
      this.requestDraw();
    };
    while (this.#panels.length < count) {
      this.#panels.push(new TrackPanel(this.#panels.length, redrawWorld));
    }
    this.#panels.forEach((panel, index) => (panel.element.hidden = index >= count));
    document.body.classList.toggle("comparing", count > 1);
    return this.#panels.slice(0, count);
  }
}
