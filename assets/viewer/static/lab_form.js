// The lab's form. It describes the walk on screen, and is mirrored in the URL.
"use strict";

/** A point, which a list shows as a landmark's name or else as its coordinates. */
class PointField {
  #select;
  #point = null;

  constructor(select, onChange) {
    this.#select = select;
    select.onchange = () => onChange(SCENE.map.landmarks[select.value]);
  }

  get point() {
    return this.#point;
  }

  set point(point) {
    const [name = ""] =
      Object.entries(SCENE.map.landmarks).find(([, xyz]) => point && isSamePoint(xyz, point)) ?? [];
    const coordinates = point?.map((value) => value.toFixed(1)).join(", ");
    this.#point = point;
    this.#select.options[0].text = point && !name ? coordinates : "Choose…";
    this.#select.value = name;
  }

  /** The point as URL text: a landmark's name, or "x,y,z". */
  get text() {
    return this.#select.value || (this.#point?.map((value) => value.toFixed(3)).join() ?? "");
  }

  /** Text that is neither a landmark nor three numbers clears the point. */
  set text(text) {
    const numbers = text.split(",").map(Number);
    if (Object.hasOwn(SCENE.map.landmarks, text)) this.point = SCENE.map.landmarks[text];
    else this.point = numbers.length === 3 && numbers.every(Number.isFinite) ? numbers : null;
  }
}

class LabForm {
  start;
  goal;
  #silenced = [];
  #silenceCombination = new Option(); // shown when several types are silenced at once

  /** `handlers` has onStart(point), onGoal(point), onSilence() and onRestart(). */
  constructor({ onStart, onGoal, onSilence, onRestart }) {
    this.start = new PointField($("#start"), onStart);
    this.goal = new PointField($("#goal"), onGoal);
    $("#settings").onsubmit = (event) => event.preventDefault();
    $("#heading").onchange = onRestart;
    $("#restart").onclick = onRestart;
    $("#silence").onchange = ({ target }) => {
      this.#setSilenced([target.value].filter(Boolean));
      onSilence();
    };
    for (const select of [$("#version"), $("#comparison")]) {
      select.onchange = () => {
        const { unavailableReason } = select.selectedOptions[0].dataset;
        if (!unavailableReason) return onRestart();
        showNotice(unavailableReason);
        this.#readVersions(readUrlState());
      };
    }
  }

  get heading() {
    return toRadians($("#heading").valueAsNumber || 0);
  }

  get silenced() {
    return this.#silenced;
  }

  readUrl() {
    const state = readUrlState();
    const computeCentroid = (triangle) =>
      [0, 1, 2].map((axis) => mean(triangle.map((vertex) => vertex[axis])));
    $("#settings").reset();
    this.#readVersions(state);
    this.start.text = state.get("start") ?? "T spawn";
    this.start.point ??= computeCentroid(SCENE.map.floors[0]);
    this.goal.text = state.get("goal") ?? "";
    if (state.has("heading")) $("#heading").value = Number(state.get("heading")) || 0;
    this.#setSilenced(state.has("silence") ? state.get("silence").split("|") : []);
  }

  writeUrl() {
    updateUrlState({
      version: $("#version").value,
      compare: $("#comparison").value,
      start: this.start.text,
      heading: $("#heading").value,
      goal: this.goal.text,
      silence: this.#silenced.join("|"),
    });
  }

  /** Show the versions and the starting pose of `tracks`. */
  showTracks(tracks) {
    const { pose } = tracks[0].frames[0];
    $("#version").value = tracks[0].policy.version;
    $("#comparison").value = tracks[1]?.policy.version ?? "";
    $("#heading").value = Number(toDegrees(pose[3]).toFixed(3));
    this.start.point = pose.slice(0, 3);
    this.writeUrl();
  }

  /** Show the goal and the lesions of `frame`. */
  showFrame({ goal, silenced }) {
    const hasSameGoal = this.goal.point && isSamePoint(goal, this.goal.point);
    if (hasSameGoal && String(silenced) === String(this.#silenced)) return;
    this.goal.point = goal;
    this.#setSilenced(silenced);
    this.writeUrl();
  }

  #readVersions(state) {
    selectOption($("#version"), state.get("version"));
    selectOption($("#comparison"), state.get("compare") ?? "");
  }

  #setSilenced(types) {
    const select = $("#silence");
    const text = types.join(", ");
    this.#silenced = types;
    this.#silenceCombination.remove();
    select.value = text;
    if (select.selectedIndex < 0) {
      select.add(Object.assign(this.#silenceCombination, { text, value: text }));
      select.value = text;
    }
  }
}
