// Numbers as text, and text as elements. Nothing on this page is ever parsed as HTML.
"use strict";

const find = (selector) => document.querySelector(selector);

function element(tag, classes, ...children) {
  const node = document.createElement(tag);
  if (classes) node.className = classes;
  node.append(...children.filter(Boolean));
  return node;
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

// What has not changed is left alone, so that a selection survives the next update.
function fill(parent, ...children) {
  const draft = parent.cloneNode();
  draft.append(...children.filter(Boolean));
  if (!draft.isEqualNode(parent)) parent.replaceChildren(...draft.childNodes);
}

function table(heads, rows, otherwise) {
  if (!rows.length) return element("p", "quiet", otherwise);
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element("table", "", row("th", heads), ...rows.map((cells) => row("td", cells)));
}

const pill = (text, tone = "") => element("span", `pill ${tone}`, text);
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? element("code", "", part) : part));

const whole = new Intl.NumberFormat("en").format;
const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const title = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
const percent = (value) => `${+(100 * value).toFixed(1)}%`;

function short(value, digits = 4) {
  const size = Math.abs(value), rounded = +value.toPrecision(digits);
  return size >= 1e6 || (size && size < 1e-4) ? rounded.toExponential() : String(rounded);
}

const figure = (name) => (value) => (name.endsWith("accuracy") && value >= 0 && value <= 1 ? percent(value) : short(value));

function inUnits(value, units) {
  const [size, unit] = units.find(([size]) => value >= size) ?? units.at(-1);
  return `${short(value / size, 3)} ${unit}`;
}

const bytes = (value) => inUnits(value, [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
const duration = (seconds) => inUnits(seconds, [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [0.001, "ms"]]);
