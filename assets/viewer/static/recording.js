// Saving and opening recordings. Files are saved as browser downloads, which overwrite nothing.
// A recording stores its tracks under the key `lanes`.
"use strict";

const RECORDING_FORMAT_VERSION = 1;

function downloadBlob(fileName, blob) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function saveRecording(recording) {
  const lanes = recording.lanes.map(({ policy, frames }) => ({
    policy,
    summary: summarizeFrames(frames),
    frames,
  }));
  const versions = lanes.map((track) => track.policy.version);
  const blob = new Blob([JSON.stringify({ ...recording, lanes })], { type: "application/json" });
  downloadBlob(`walk-${versions.join("-")}.json`, blob);
}

/** Have the server draw each track as a GIF. Throws an error whose message can be shown. */
async function saveGifs(recording) {
  for (const { policy, frames } of [...recording.lanes]) {
    const body = JSON.stringify({ policy, frames });
    const response = await fetch("gif", { method: "POST", body });
    if (!response.ok) throw new Error(await response.text());
    downloadBlob(`walk-${policy.version}.gif`, await response.blob());
  }
}

const matchesScene = ({ map, brain }) =>
  map.digest === SCENE.map.digest && brain.digest === SCENE.brain.digest;

/** The recording in `file`. Throws an error whose message can be shown. */
async function readRecording(file) {
  let recording;
  try {
    recording = JSON.parse(await file.text());
    if (!isValidRecording(recording)) throw new TypeError();
  } catch {
    throw new Error(`The file ${file.name} is not a recording that this lab can read.`);
  }
  if (!matchesScene(recording)) {
    const source = `${recording.map.name} with ${recording.brain.name}`;
    throw new Error(`The file ${file.name} was recorded on ${source}. Start the lab with those.`);
  }
  return recording;
}

function isValidFrame({ time, pose, goal, depth, rates, cue, turn, speed, silenced }) {
  const numbers = [time, cue === null ? 0 : cue, turn, speed, ...pose, ...goal, ...rates];
  return (
    numbers.every(Number.isFinite) &&
    pose.length === 4 &&
    goal.length === 3 &&
    atob(depth).length === SCENE.camera.width * SCENE.camera.height &&
    Array.isArray(silenced)
  );
}

function isValidRecording({ format, format_version, map, brain, lanes }) {
  const isValidTrack = ({ policy, frames }) =>
    Object.hasOwn(SCENE.versions, policy.version) && frames.length && frames.every(isValidFrame);
  return (
    format === "recording" &&
    format_version === RECORDING_FORMAT_VERSION &&
    map.digest &&
    brain.digest &&
    [1, 2].includes(lanes.length) &&
    lanes.every(isValidTrack)
  );
}
