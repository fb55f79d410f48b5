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

// Only what has changed is touched, so that a selection and the keyboard's focus survive an update.
function fill(parent, ...children) {
  const draft = parent.cloneNode();
  draft.append(...children.filter(Boolean));
  patch(parent, draft);
}

function patch(node, draft) {
  const [old, fresh] = [[...node.childNodes], [...draft.childNodes]];
  old.slice(fresh.length).forEach((child) => child.remove());
  fresh.forEach((child, at) => {
    if (!old[at]) node.append(child);
    else if (old[at].cloneNode().isEqualNode(child.cloneNode())) patch(old[at], child);
    else old[at].replaceWith(child);
  });
}

// Gives a <select> these [value, text] options. Returns the chosen value, which stays if it can.
function offer(select, options, wanted = select.value) {
  fill(select, ...options.map(([value, text]) => new Option(text, value)));
  const value = options.some(([value]) => value === wanted) ? wanted : options[0]?.[0];
  if (select.value !== value) select.value = value;
  return value;
}

function table(heads, rows, otherwise) {
  if (!rows.length) return quiet(otherwise);
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element("table", "", row("th", heads), ...rows.map((cells) => row("td", cells)));
}

const pill = (text, tone = "") => element("span", `pill ${tone}`, text);
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? element("code", "", part) : part));
const quiet = (text) => element("p", "quiet", ...withCode(text));
const scroll = (content) => Object.assign(element("div", "scroll", content), { tabIndex: 0 });
const card = (kind, name, note, ...content) => element("section", `card ${kind}`, element("div", "heading", element("h2", "", name), element("span", "quiet", note)), ...content);

const address = (choices) => `#${new URLSearchParams(Object.entries(choices).filter(([, value]) => value))}`;
const link = (text, choices) => Object.assign(element("a", "", text), { href: address(choices) });

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const date = (time) => new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
const whole = new Intl.NumberFormat("en").format;
const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const title = (name) => name[0].toUpperCase() + name.replace(/^train_/, "training_").slice(1).replaceAll("_", " ");
const percent = (value) => `${+(100 * value).toFixed(1)}%`;

function short(value, digits = 4) {
  const size = Math.abs(value), rounded = +value.toPrecision(digits);
  return size >= 1e6 || (size && size < 1e-4) ? rounded.toExponential() : String(rounded);
}

const isShare = (name) => /accuracy$|^(test_|personal_)?(recall|precision)_/.test(name);
const figure = (name) => (value) => (isShare(name) && value >= 0 && value <= 1 ? percent(value) : short(value));

function inUnits(value, units) {
  const [size, unit] = units.find(([size]) => value >= size) ?? units.at(-1);
  return `${short(value / size, 3)} ${unit}`;
}

const bytes = (value) => inUnits(value, [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
const duration = (seconds) => inUnits(seconds, [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [0.001, "ms"]]);
