// Queries on a track's frames. A `position` is a frame index that may be fractional.
"use strict";

/** A track that has ended stays on its last frame while the other track continues. */
const getFrameIndex = (frames, position) => Math.min(Math.floor(position), frames.length - 1);

const getFrame = (frames, position) => frames[getFrameIndex(frames, position)];

/** [x, y, z, heading], interpolated between two frames. */
function interpolatePose(frames, position) {
  const from = getFrame(frames, position).pose;
  const to = getFrame(frames, position + 1).pose;
  const delta = [to[0] - from[0], to[1] - from[1], to[2] - from[2], wrapAngle(to[3] - from[3])];
  return from.map((value, axis) => value + (position % 1) * delta[axis]);
}

const getTrail = (frames, position) => [
  ...frames.slice(0, getFrameIndex(frames, position) + 1).map((frame) => frame.pose),
  interpolatePose(frames, position),
];

/** The time of frame `index` in seconds, without floating-point noise. */
const getFrameTime = (index) => Number((index * SCENE.agent.actionS).toFixed(1));

/**
 * The outcome of `frames`: {ending, duration_s, lesions}. Each lesion is one interval
 * {type, start_s, end_s} during which a cell type was silenced.
 */
function summarizeFrames(frames) {
  const lesions = [];
  for (const [index, { silenced, ending }] of frames.entries()) {
    if (ending) continue; // a terminal frame does not advance the brain
    for (const type of silenced) {
      const previous = lesions.findLast((lesion) => lesion.type === type);
      if (previous?.end_s === getFrameTime(index)) previous.end_s = getFrameTime(index + 1);
      else lesions.push({ type, start_s: getFrameTime(index), end_s: getFrameTime(index + 1) });
    }
  }
  const actionCount = frames.findLastIndex((frame) => !frame.ending) + 1;
  const duration_s = getFrameTime(Math.min(actionCount, frames.length - 1));
  return { ending: frames.at(-1).ending, duration_s, lesions };
}
