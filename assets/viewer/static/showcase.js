// The showcase's page: it loads the prepared walks of the selected case and versions.
"use strict";

const CASES = JSON.parse($("#case-list").textContent);
const viewer = new Viewer();
let latestRequest;

/** Each walk is a script that stores gzipped JSON on its own element. */
async function loadTrack({ file }) {
  const script = createElement("script", { src: file });
  await new Promise((resolve) => {
    script.onload = resolve;
    script.onerror = resolve;
    document.head.append(script);
  });
  script.remove();
  try {
    const stream = new Blob([decodeBase64(script.packed)]).stream();
    return await new Response(stream.pipeThrough(new DecompressionStream("gzip"))).json();
  } catch {
    throw new Error(`Could not load ${file}. Reload the page, or copy the whole directory again.`);
  }
}

function labelCases(version) {
  document.querySelectorAll(".case small").forEach((label, index) => {
    const { success, duration_s } = CASES[index].walks[version];
    label.textContent = success ? `${duration_s.toFixed(1)} s` : "failed";
    label.classList.toggle("failed", !success);
  });
}

async function showSelection() {
  const { number, walks } = CASES.find((entry) => entry.number === +$("#cases :checked").value);
  const versions = getSelectedVersions();
  updateUrlState({ version: versions[0], compare: versions[1] ?? "", case: number });
  labelCases(versions[0]);
  showNotice("");
  viewer.showPlaceholder(versions, `Loading case ${number}…`);
  const request = Promise.all(versions.map((version) => loadTrack(walks[version])));
  latestRequest = request;
  try {
    const tracks = await request;
    if (request === latestRequest) viewer.showTracks(tracks, false);
  } catch (error) {
    if (request !== latestRequest) return;
    viewer.showPlaceholder(versions, `Case ${number} could not be loaded`);
    showNotice(error.message);
  }
}

function loadUrl() {
  const state = readUrlState();
  $("#settings").reset();
  selectOption($("#version"), state.get("version"));
  selectOption($("#comparison"), state.get("compare"));
  for (const input of document.querySelectorAll("#cases input")) {
    if (input.value === state.get("case")) input.checked = true;
  }
  showSelection();
}

$("#settings").onchange = showSelection;
addEventListener("hashchange", loadUrl);
loadUrl();
