// Playback shortcuts. A control keeps these keys only if it was reached with Tab, so that the
// page works without a pointer, and a list or button that was clicked does not capture them.
"use strict";

const SHIFT_STEP_FRAMES = 10;

function bindPlaybackKeys(player) {
  let isTabNavigating = false;

  /** Whether the focused element `target` uses `key` itself. */
  function isKeyReserved({ target, key }) {
    if (target.closest("dialog[open], input[type=number]")) return true;
    const controls = key === " " ? "select, button" : "select, fieldset, .table-scroller";
    return isTabNavigating && Boolean(target.closest(controls));
  }

  addEventListener("pointerdown", () => (isTabNavigating = false), { capture: true });
  addEventListener("change", ({ target }) => {
    if (!isTabNavigating) target.blur();
  });
  addEventListener("keydown", (event) => {
    if (event.key === "Tab") isTabNavigating = true;
    if (event.key === "Escape") event.target.blur();
    const frameCount = event.shiftKey ? SHIFT_STEP_FRAMES : 1;
    const action = {
      " ": () => player.togglePlayback(),
      ArrowLeft: () => player.step(-frameCount),
      ArrowRight: () => player.step(frameCount),
      Home: () => player.pauseAt(0),
      End: () => player.pauseAt(player.lastIndex),
      "-": () => player.changeSpeed(-1),
      "+": () => player.changeSpeed(1),
      "=": () => player.changeSpeed(1),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey || isKeyReserved(event)) return;
    event.preventDefault();
    if (!isTabNavigating) event.target.blur(); // or the key's release would activate a button
    action();
  });
}
