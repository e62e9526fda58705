// Shared helpers. The scripts are not modules, which a page opened from disk cannot load.
"use strict";

const $ = (selector, parent = document) => parent.querySelector(selector);

/** The map, the displayed cells and the agent's limits, from common/fly/viewer.py. */
const SCENE = JSON.parse($("#scene").textContent);

const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const toDegrees = (radians) => (radians * 180) / Math.PI;
const toRadians = (degrees) => (degrees * Math.PI) / 180;
const wrapAngle = (radians) => Math.atan2(Math.sin(radians), Math.cos(radians));
const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

/** Whether two [x, y, z] points agree to a centimetre. */
const isSamePoint = (a, b) => a.every((value, axis) => Math.abs(value - b[axis]) < 0.01);

function formatSigned(value, digits) {
  const magnitude = Math.abs(value).toFixed(digits);
  return Number(magnitude) === 0 ? magnitude : (value < 0 ? "−" : "+") + magnitude;
}

/** A custom property of page.css, for drawing on a canvas. */
const getThemeColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

const cloneTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);

const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

function appendSvg(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  setAttributes(element, attributes);
  element.textContent = text;
  return parent.appendChild(element);
}

/** Show `text` in `element`, or hide the element if `text` is empty. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

/** Capitalizes `text`, because the server's error messages start in lower case. */
const showNotice = (text) => setText($("#notice"), text.charAt(0).toUpperCase() + text.slice(1));
// Selecting a suggested command in order to copy it must not dismiss the notice.
$("#notice").onclick = () => getSelection().isCollapsed && showNotice("");

const getSelectedVersions = () => [$("#version").value, $("#comparison").value].filter(Boolean);

/** Select the enabled option of `select` that has `value`. An unknown value changes nothing. */
function selectOption(select, value) {
  const options = [...select.options];
  if (options.some((option) => option.value === value && !option.disabled)) select.value = value;
}

/** The page's selection is kept in the URL's fragment, which also works for a file URL. */
const readUrlState = () => new URLSearchParams(location.hash.slice(1));

/** Merge `values` into the fragment. An empty value removes its key. */
function updateUrlState(values) {
  const state = readUrlState();
  for (const [key, value] of Object.entries(values)) {
    if (value === "") state.delete(key);
    else state.set(key, value);
  }
  if (`#${state}` !== location.hash) history.replaceState(null, "", `#${state}`);
}
