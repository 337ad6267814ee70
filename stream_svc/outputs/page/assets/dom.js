// Builds the page from text nodes and attributes only, so that no input is ever parsed as markup.

const SVG_TAGS = new Set(["svg", "g", "line", "path", "rect", "text"]);
// Rows of one table. The JSON report has them all.
const MAX_ROWS = 200;

export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isShown));
  return element;
}

const isShown = (value) => value !== null && value !== undefined && value !== false;

// Changes only what differs, so that focus, selected text, scrolling and opened sections outlive an update.
export function render(parent, ...children) {
  patchChildren(parent, h("div", {}, children));
}

function patchChildren(current, wanted) {
  const nodes = [...wanted.childNodes];
  nodes.forEach((node, index) => {
    const old = current.childNodes[index];
    if (!old) current.append(node);
    else if (old.nodeName !== node.nodeName || old.dataset?.key !== node.dataset?.key) old.replaceWith(node);
    else if (old.nodeType !== Node.TEXT_NODE) patchElement(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
  while (current.childNodes.length > nodes.length) current.lastChild.remove();
}

function patchElement(old, wanted) {
  if (wanted.hasAttribute("data-own")) return; // its owner fills it
  for (const name of new Set([...old.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  old.onclick = wanted.onclick;
  old.onchange = wanted.onchange;
  patchChildren(old, wanted);
}

// A column is [heading, cell of a row, "number" to align it right or "whole" not to wrap it].
export function table(columns, rows) {
  if (!rows.length) return null;
  const head = columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title));
  const line = (row) =>
    h(
      "tr",
      {},
      columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row))),
    );
  return h(
    "div",
    { class: "scroll", tabindex: 0 },
    h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows.slice(0, MAX_ROWS).map(line))),
    omitted(rows.length - MAX_ROWS),
  );
}

export const omitted = (count) => count > 0 && note(`${count} more are in the JSON report.`);

export const note = (...text) => h("p", { class: "note" }, text);

export function card(id, title, ...body) {
  const content = body.flat(Infinity).filter(isShown);
  return h(
    "section",
    { class: "card", id, "data-key": id, hidden: !content.length },
    h("h2", {}, title),
    content,
  );
}

export const folded = (title, ...body) => h("details", {}, h("summary", {}, title), body);

// Pairs of [label, value]; those without a value are left out.
export function facts(pairs, kind = "facts") {
  const known = pairs.filter(([, value]) => isShown(value));
  return h(
    "dl",
    { class: kind },
    known.map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))),
  );
}

const TONE_SIGNS = { good: "✓", warn: "▲", bad: "■", quiet: "○" };

// Each tone has a sign of its own, so that colour is never the only cue.
export const badge = (tone, text) =>
  h("span", { class: `badge ${tone}` }, h("span", { "aria-hidden": "true" }, TONE_SIGNS[tone]), text);
