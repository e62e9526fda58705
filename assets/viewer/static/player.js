// The playhead and its buttons. It requests animation frames only while it plays.
"use strict";

const PREFETCH_S = 1.5; // of playback, which absorbs slow steps and slow drawing

class Player {
  position = 0; // in frames
  isPlaying = false;
  isStreaming = false; // more frames will arrive, so the last one is not the end
  isHeld = false; // the playhead must stay on its frame, which the server is recomputing
  #tracks = [];
  #seekTarget = null; // a frame index to move to once it has arrived and the playhead is free
  #onMove;
  #lastTickMs;
  #animationId;
  #reducedMotion = matchMedia("(prefers-reduced-motion: reduce)");

  constructor(onMove) {
    this.#onMove = onMove;
    $("#play").onclick = () => this.togglePlayback();
    $("#back").onclick = () => this.step(-1);
    $("#forward").onclick = () => this.step(1);
    $("#scrub").oninput = (event) => this.pauseAt(event.target.valueAsNumber);
  }

  get speed() {
    return Number($("#speed").value);
  }

  get frameIndex() {
    return Math.floor(this.position);
  }

  get lastIndex() {
    return Math.max(1, ...this.#tracks.map((track) => track.frames.length)) - 1;
  }

  get displayPosition() {
    return this.#reducedMotion.matches ? this.frameIndex : this.position;
  }

  /** The last frame that playback will soon need. */
  get prefetchIndex() {
    const lookaheadS = this.isPlaying ? this.speed * PREFETCH_S : 0;
    return (this.#seekTarget ?? this.frameIndex) + 1 + Math.ceil(lookaheadS / SCENE.agent.actionS);
  }

  load(tracks, isStreaming) {
    this.#tracks = tracks;
    this.isStreaming = isStreaming;
    this.isHeld = false;
    this.pauseAt(0);
  }

  play() {
    if (this.isPlaying || !this.#tracks.length) return;
    if (this.#isAtEnd) this.position = 0;
    this.isPlaying = true;
    this.#seekTarget = null;
    this.#lastTickMs = performance.now();
    this.#animationId = requestAnimationFrame(() => this.#tick());
    this.#onMove();
  }

  pauseAt(index) {
    cancelAnimationFrame(this.#animationId);
    this.isPlaying = false;
    const isDeferred = this.isHeld || (this.isStreaming && index > this.lastIndex);
    this.#seekTarget = isDeferred ? Math.max(index, 0) : null;
    this.#seek(index);
  }

  togglePlayback() {
    if (this.isPlaying) this.pauseAt(this.frameIndex);
    else this.play();
  }

  step(frameCount) {
    this.pauseAt((this.#seekTarget ?? this.frameIndex) + frameCount);
  }

  /** Call when frames were added or removed. */
  handleFramesChanged() {
    if (this.#seekTarget === null) this.#seek(this.position);
    else this.pauseAt(this.#seekTarget);
  }

  changeSpeed(optionOffset) {
    const select = $("#speed");
    select.selectedIndex = clamp(select.selectedIndex + optionOffset, 0, select.length - 1);
  }

  drawControls() {
    const formatTime = (index) => getFrameTime(index).toFixed(1);
    setText($("#play"), this.isPlaying ? "Pause" : "Play");
    setText($("#clock"), `${formatTime(this.frameIndex)} / ${formatTime(this.lastIndex)} s`);
    $("#scrub").max = this.lastIndex;
    $("#scrub").value = this.frameIndex;
    for (const selector of ["#back", "#play", "#forward", "#scrub"]) {
      $(selector).disabled = !this.#tracks.length;
    }
  }

  get #isAtEnd() {
    return !this.isStreaming && !this.isHeld && this.position >= this.lastIndex;
  }

  #seek(position) {
    if (!this.isHeld) this.position = clamp(position, 0, this.lastIndex);
    this.#onMove();
  }

  #tick() {
    const nowMs = performance.now();
    // A hidden tab gets no animation frames, and must not jump ahead when it becomes visible.
    const elapsedS = Math.min((nowMs - this.#lastTickMs) / 1000, 1);
    this.#lastTickMs = nowMs;
    this.#seek(this.position + (elapsedS * this.speed) / SCENE.agent.actionS);
    if (this.#isAtEnd) this.pauseAt(this.lastIndex);
    else this.#animationId = requestAnimationFrame(() => this.#tick());
  }
}
