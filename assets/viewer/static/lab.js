// The lab's page: it turns the form into requests, and the responses into tracks for the viewer.
"use strict";

const TIMING_WINDOW_STEPS = 20; // that the real-time factor is averaged over
const MAX_SOMA_FRAMES = 1200; // older frames drop their soma levels, which take 140 kB each
const DISCONNECTED_NOTICE =
  "The lab’s server is not running. Start it again, and this page reconnects.";
const STALLED_NOTICE = "The lab’s server is not responding. The walk continues when it does.";

class Lab {
  #viewer = new Viewer();
  #form = new LabForm({
    onStart: (point) => this.#setStart(point),
    onGoal: (point) => this.#setGoal(point),
    onSilence: () => this.#changeWalk("silence", { silence: this.#form.silenced }),
    onRestart: () => this.#startWalk(),
  });
  #connection = new Connection({
    hello: (identity) => this.#handleHello(identity),
    refused: ({ message }) => this.#handleRefusal(message),
    walk: (walk) => (this.#announcedWalk = walk),
    frames: (step, somaLevels) => this.#handleFrames(step, somaLevels),
    close: (reason) => this.#handleClose(reason),
    stall: (isStalled) => this.#handleStall(isStalled),
  });
  #recording = null; // on screen
  #walkId = null; // of the walk on screen, while the server can continue or change it
  #announcedWalk = null; // a walk whose first frames have not arrived yet
  #pendingRequests = []; // {type, isCancelled} for each unanswered walk, goal or silence request
  #requestedIndex = 0;
  #stepDurationsS = [];

  constructor() {
    this.#viewer.onPlayheadMove = () => this.#requestFrames();
    this.#viewer.onFrameDrawn = () => this.#syncForm();
    $("#stop").onclick = () => this.#stopWalk();
    $("#minimap .layers").onclick = (event) =>
      pickFloor(this.#viewer.minimap.getPointerPosition(event), (point) => this.#handlePick(point));
    addEventListener("floorpick", ({ detail }) => this.#handlePick(detail));
    $("#tracks").onclick = ({ target }) => {
      if (target.matches("button[data-view]")) this.#setBrainView(target.dataset.view);
    };
    this.#addFileListeners();
    addEventListener("hashchange", () => this.#loadUrl());
    this.#loadUrl();
  }

  /** The frame at the playhead, of a track that has not ended there if there is one. */
  get #displayedFrame() {
    const { tracks, player } = this.#viewer;
    const frames = tracks.map((track) => track.frames[player.frameIndex]).filter(Boolean);
    return frames.find((frame) => !frame.ending) ?? frames[0];
  }

  #loadUrl() {
    this.#form.readUrl();
    this.#setBrainView(readUrlState().get("view"));
    this.#startWalk();
  }

  #setBrainView(view) {
    const showsSomata = view === "nervous-system" && Boolean(SCENE.brain.somata);
    document.body.classList.toggle("shows-somata", showsSomata);
    updateUrlState({ view: showsSomata ? view : "" });
  }

  #addFileListeners() {
    const showError = (error) => showNotice(error.message);
    $("#save-recording").onclick = () => saveRecording(this.#recording);
    $("#save-gif").onclick = () => {
      showNotice("Drawing the GIF…");
      saveGifs(this.#recording).then(() => this.#clearNotice(), showError);
    };
    $("#open-recording").onclick = () => $("#recording-file").click();
    $("#recording-file").onchange = ({ target }) => {
      readRecording(target.files[0]).then((recording) => this.#openRecording(recording), showError);
      target.value = "";
    };
  }

  #handlePick(point) {
    if ($("#click-sets-start").checked) this.#setStart(point);
    else this.#setGoal(point);
  }

  #setStart(point) {
    this.#form.start.point = point;
    this.#form.goal.point = null;
    $("#click-sets-goal").checked = true;
    this.#startWalk();
  }

  #setGoal(point) {
    this.#form.goal.point = point;
    this.#changeWalk("goal", { goal: point });
  }

  /** Start the form's walk, or show the fly at its start until the walk can begin. */
  #startWalk() {
    const { heading, silenced: silence } = this.#form;
    const versions = getSelectedVersions();
    const start = this.#form.start.point;
    const goal = this.#form.goal.point;
    this.#clearNotice();
    this.#form.writeUrl();
    if (goal && this.#connection.isReady) {
      const somata = Boolean(SCENE.brain.somata);
      this.#sendRequest("walk", { versions, start, heading, goal, silence, somata });
    } else if (goal && this.#recording) {
      this.#restoreForm(); // the frames on screen cannot be replaced without the server
    } else {
      this.#stopWalk();
      this.#recording = null;
      this.#viewer.isLive = this.#connection.isReady;
      const prompt = "Click a goal on the map to begin";
      this.#viewer.showPlaceholder(versions, prompt, [...start, heading]);
    }
    this.#drawControls();
  }

  /** Apply a new goal or lesion from the frame on screen, or start again if the walk is over. */
  #changeWalk(type, fields) {
    const { player } = this.#viewer;
    const isStarting = this.#pendingRequests.some((request) => request.type === "walk");
    if (!this.#walkId || isStarting || this.#displayedFrame.ending) return this.#startWalk();
    this.#clearNotice();
    this.#form.writeUrl();
    player.isHeld = true;
    this.#sendRequest(type, { ...fields, frame: player.frameIndex });
  }

  #sendRequest(type, fields) {
    this.#pendingRequests.push({ type, isCancelled: false });
    this.#connection.send(type, fields);
  }

  /** Remove the oldest pending request, and return whether its response is still expected. */
  #completeRequest() {
    const request = this.#pendingRequests.shift();
    if (!this.#pendingRequests.length) this.#viewer.player.isHeld = false;
    return !request?.isCancelled;
  }

  #stopWalk() {
    this.#connection.send("stop");
    this.#walkId = null;
    for (const request of this.#pendingRequests) request.isCancelled = true;
    Object.assign(this.#viewer.player, { isStreaming: false, isHeld: false });
    this.#drawControls();
  }

  #openRecording(recording) {
    this.#recording = recording;
    this.#stopWalk();
    this.#clearNotice();
    this.#viewer.showTracks(recording.lanes, false);
    this.#restoreForm();
  }

  #requestFrames() {
    const { isStreaming, prefetchIndex } = this.#viewer.player;
    if (isStreaming && !this.#pendingRequests.length && prefetchIndex > this.#requestedIndex) {
      this.#requestedIndex = prefetchIndex;
      this.#connection.send("advance", { walk: this.#walkId, until: prefetchIndex });
    }
  }

  #handleFrames({ index, frames, seconds, rewound }, somaLevels) {
    const newWalk = this.#announcedWalk;
    this.#announcedWalk = null;
    if (newWalk || rewound) {
      if (!this.#completeRequest()) return;
      this.#requestedIndex = index;
    }
    if (newWalk) {
      this.#recording = newWalk.recording;
      this.#walkId = newWalk.walk;
      this.#stepDurationsS = [];
    }
    if (!this.#walkId) return; // the frames were in flight when the walk was stopped

    const tracks = this.#recording.lanes;
    tracks.forEach((track, trackIndex) => storeFrame(track.frames, index, frames[trackIndex]));
    if (SCENE.brain.somata) storeSomaLevels(tracks, index, somaLevels);
    if (newWalk) {
      this.#viewer.showTracks(tracks, true);
      $(".stage")?.scrollIntoView({ block: "nearest" });
    }
    if (rewound) this.#viewer.resetHistory();
    this.#viewer.player.isStreaming = tracks.some((track) => !track.frames.at(-1).ending);
    this.#viewer.player.handleFramesChanged();
    this.#stepDurationsS.push(seconds);
    this.#drawControls();
  }

  #handleRefusal(message) {
    this.#completeRequest();
    this.#restoreForm();
    this.#requestedIndex = 0; // the server stops streaming before it applies a change
    this.#viewer.player.handleFramesChanged();
    showNotice(message);
  }

  #handleHello(identity) {
    if (!matchesScene(identity)) location.reload(); // it was restarted with another map or brain
    this.#clearNotice();
    if (!this.#recording) this.#startWalk(); // the form may already have a goal
    this.#drawControls();
  }

  #handleClose(reason) {
    this.#announcedWalk = null;
    this.#pendingRequests = [];
    this.#stopWalk();
    this.#viewer.isLive = false;
    this.#viewer.requestDraw();
    showNotice(reason || DISCONNECTED_NOTICE);
  }

  #handleStall(isStalled) {
    this.#viewer.isStalled = isStalled;
    this.#viewer.requestDraw();
    showNotice(isStalled ? STALLED_NOTICE : "");
  }

  /** Make the whole form describe the walk on screen. */
  #restoreForm() {
    if (!this.#recording) return;
    this.#form.showTracks(this.#recording.lanes);
    this.#syncForm();
  }

  #syncForm() {
    const isChanging = this.#pendingRequests.some((request) => !request.isCancelled);
    if (this.#recording && !isChanging) this.#form.showFrame(this.#displayedFrame);
  }

  #clearNotice() {
    if (this.#connection.isReady && !this.#viewer.isStalled) showNotice("");
  }

  #drawControls() {
    const { isReady } = this.#connection;
    const { player } = this.#viewer;
    $("#restart").disabled = !(isReady && (this.#form.goal.point || this.#recording));
    $("#stop").disabled = !player.isStreaming;
    $("#save-recording").disabled = !this.#recording;
    $("#save-gif").disabled = !(isReady && this.#recording);

    const factor = SCENE.agent.actionS / mean(this.#stepDurationsS.slice(-TIMING_WINDOW_STEPS));
    const text = `Computed at ${factor.toFixed(factor < 10 ? 2 : 0)}× real time`;
    setText($("#real-time-factor"), this.#walkId ? text : "");
    $("#real-time-factor").classList.toggle("slow", factor < player.speed);
  }
}

/**
 * Make `frame` entry `index` of `frames`, and remove later ones. A null `frame` means that the
 * track has ended. A track that resumes for a new goal repeats its terminal frame until `index`.
 */
function storeFrame(frames, index, frame) {
  frames.splice(index);
  if (!frame) return;
  while (frames.length < index) {
    const repeated = { ...frames.at(-1), time: getFrameTime(frames.length) };
    somaLevelsByFrame.set(repeated, somaLevelsByFrame.get(frames.at(-1)));
    frames.push(repeated);
  }
  frames.push(frame);
}

/** `buffer` has one byte for each soma, for each track that has a frame at `index`. */
function storeSomaLevels(tracks, index, buffer) {
  const { count } = SCENE.brain.somata;
  const activeTracks = tracks.filter(({ frames }) => frames[index]);
  for (const [position, { frames }] of activeTracks.entries()) {
    somaLevelsByFrame.set(frames[index], new Uint8Array(buffer, position * count, count));
    somaLevelsByFrame.delete(frames[index - MAX_SOMA_FRAMES]);
  }
}

new Lab();
