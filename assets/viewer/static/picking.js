// Converts a click on the minimap to a point on one floor.
"use strict";

/** Call `onPick` with [x, y, z], after asking which floor if several cover `point`. */
function pickFloor(point, onPick) {
  const heights = findFloorHeights(SCENE.map.floors, point);
  if (heights.length === 1) onPick([...point, heights[0]]);
  else if (heights.length) showFloorDialog(heights, (height) => onPick([...point, height]));
  else if (findFloorHeights(SCENE.map.unreachable, point).length) {
    showNotice("That floor cannot be reached on foot. Choose a point on the main floor.");
  } else showNotice("There is no floor there. Choose a point on the map’s floor.");
}

function showFloorDialog(heights, onSelect) {
  const buttons = heights.map((height, index) => {
    const name = index === 0 ? "Upper" : index === heights.length - 1 ? "Lower" : "Middle";
    const textContent = `${name} floor, at ${formatSigned(height, 1)} m`;
    return createElement("button", { textContent, onclick: () => onSelect(height) });
  });
  $("#floor-dialog .buttons").replaceChildren(...buttons);
  $("#floor-dialog").showModal();
}
