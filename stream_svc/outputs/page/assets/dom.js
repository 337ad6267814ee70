// Builds the page from text nodes and attributes only, so that no input is ever parsed as markup.

const SVG_TAGS = new Set(["svg", "g", "line", "path", "rect", "text", "title"]);
const HANDLERS = ["onclick", "onchange", "oninput", "ontoggle"];
// Rows of one table or list. The JSON has them all.
export const MAX_ROWS = 200;

export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isShown));
  if (tag === "select") element.value = attributes.value;
  return element;
}

const isShown = (value) => value !== null && value !== undefined && value !== false;

// Changes only what differs, so that focus, selected text, scrolling and opened sections outlive an update.
// An element with a `data-key` keeps all of that when it changes places with its siblings.
export function render(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, h("div", {}, children));
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function patchChildren(current, wanted) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const unused = new Map();
  for (const node of current.childNodes) {
    if (!unused.has(identity(node))) unused.set(identity(node), []);
    unused.get(identity(node)).push(node);
  }
  const pairs = [...wanted.childNodes].map((node) => [unused.get(identity(node))?.shift(), node]);
  [...unused.values()].flat().forEach((node) => node.remove());
  let next = current.firstChild;
  for (const [old, node] of pairs) {
    if (old && old === next) next = next.nextSibling;
    else current.insertBefore(old ?? node, next);
    if (old?.nodeType === Node.ELEMENT_NODE) patchElement(old, node);
    else if (old && old.data !== node.data) old.data = node.data;
  }
}

function patchElement(old, wanted) {
  if (wanted.hasAttribute("data-own")) return; // its owner fills it
  for (const name of new Set([...old.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
    if (name === "value") old.value = value ?? "";
  }
  for (const name of HANDLERS) old[name] = wanted[name];
  patchChildren(old, wanted);
}

// A column is [heading, cell of a row, "number" to align it right or "whole" not to wrap it].
// On a phone each row becomes a block, whose cells carry their headings.
export function table(columns, rows, keyOf = () => null) {
  if (!rows.length) return null;
  const head = columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title));
  const line = (row) =>
    h(
      "tr",
      { "data-key": keyOf(row) },
      columns.map(([title, cell, kind]) => h("td", { class: kind, "data-label": title }, cell(row))),
    );
  return h(
    "div",
    { class: "scroll", tabindex: 0 },
    h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows.slice(0, MAX_ROWS).map(line))),
    omitted(rows.length - MAX_ROWS),
  );
}

export const omitted = (count) => count > 0 && note(`${count} more are in the JSON.`);

export const note = (...text) => h("p", { class: "note" }, text);

export const separated = (items) => items.map((item, index) => [index > 0 && ", ", item]);

export function card(id, title, ...body) {
  const content = body.flat(Infinity).filter(isShown);
  return h(
    "section",
    { class: "card", id, "data-key": id, tabindex: -1, hidden: !content.length },
    h("h2", {}, title),
    content,
  );
}

export const folded = (title, ...body) => h("details", {}, h("summary", {}, title), body);

const unfolded = new Set();

// For long lists, which are built anew at each update: the body is made only while it is open.
export function foldedLazily(key, title, makeBody) {
  const content = () => [h("summary", {}, title), unfolded.has(key) && makeBody()];
  const ontoggle = ({ target }) => {
    unfolded[target.open ? "add" : "delete"](key);
    render(target, content());
  };
  return h("details", { ontoggle, open: unfolded.has(key) }, content());
}

// Pairs of [label, value]; those without a value are left out.
export function facts(pairs, kind = "facts") {
  const known = pairs.filter(([, value]) => isShown(value));
  return h(
    "dl",
    { class: kind },
    known.map(([label, value]) => h("div", { "data-key": label }, h("dt", {}, label), h("dd", {}, value))),
  );
}

// Options are pairs of [key, text].
export function switcher(label, options, current, linkTo) {
  const option = ([key, text]) =>
    h("a", { href: linkTo(key), "data-key": key, "aria-current": key === current && "true" }, text);
  const attributes = { class: "switch", role: "group", "aria-label": label, "data-key": label };
  return options.length > 1 && h("span", attributes, options.map(option));
}

const TONE_SIGNS = { good: "✓", warn: "▲", bad: "■", quiet: "○" };

// Each tone has a sign of its own, so that colour is never the only cue.
export const badge = (tone, text) =>
  h("span", { class: `badge ${tone}` }, h("span", { "aria-hidden": "true" }, TONE_SIGNS[tone]), text);
