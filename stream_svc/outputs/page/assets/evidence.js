// A finding's evidence. Detectors choose their own, so it is laid out by its shape, with units from the keys.

import { facts, folded, h, separated, table } from "dom";
import * as format from "format";

const FIRST_FRAMES = 4;
const IN_LIBRARY = /\S*\/(site-packages|dist-packages|lib\/python[\d.]+)\//;
// A bare number beside the word "rank" would read as a rank.
const COUNTS_RANKS = /_ranks$|^(victims|peers)$/;
const LISTS_RANKS = /ranks$|^(not_arrived|furthest_behind|most_often_slowest)$/;
const IS_SHARE = /^excess$|share/;
// The finding's block shows these itself.
const SHOWN_ELSEWHERE = ["sides", "stack_groups", "cleared", "group_role"];

// `rankName` gives a rank's link, or its plain name.
export function evidenceOf(finding, rankName) {
  const hidden = [...SHOWN_ELSEWHERE, finding.evidence.stack_groups?.length > 0 && "stacks"];
  const rest = Object.entries(finding.evidence).filter(([key]) => !hidden.includes(key));
  return laidOut(Object.fromEntries(rest), "", rankName);
}

function laidOut(value, key, rankName) {
  if (Array.isArray(value)) return list(value, key, rankName);
  if (value !== null && typeof value === "object") {
    const filled = Object.entries(value).filter(([, each]) => each !== null && !isEmpty(each));
    const pairs = filled.map(([name, each]) => [label(name, each), laidOut(each, name, rankName)]);
    return facts(pairs, "evidence");
  }
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number") return format.text(value);
  if (key.includes("seconds")) return format.seconds(value);
  if (COUNTS_RANKS.test(key)) return format.plural(value, "rank");
  if (key.endsWith("slowdown_ratio")) return `${value} times`;
  return IS_SHARE.test(key) ? format.percent(value) : format.text(value);
}

const isEmpty = (value) => typeof value === "object" && !Object.keys(value).length;

function label(key, value) {
  const name = typeof value === "number" ? key.replace(/_ranks$/, "") : key;
  return format.capital(format.words(name.replace(/_?seconds/, " time").trim()));
}

function list(items, key, rankName) {
  const each = (item, name = key) => laidOut(item, name, rankName);
  if (items.length && items.every((item) => item?.constructor === Object)) {
    const keys = [...new Set(items.flatMap(Object.keys))];
    const kind = (name) => (items.every((item) => typeof item[name] === "number") ? "number" : null);
    return table(
      keys.map((name) => [label(name), (item) => each(item[name], name), kind(name)]),
      items,
    );
  }
  if (LISTS_RANKS.test(key) && items.every(Number.isInteger)) return separated(items.map((n) => rankName(n)));
  const hasOwnLine = (item) => typeof item === "object" || String(item).includes(" ");
  if (items.some(hasOwnLine)) return items.map((item) => h("div", { class: "code" }, each(item)));
  return items.map((item) => each(item)).join(", ");
}

// Where the ranks of a stopped job stand: by call if they disagree about it, else by stack.
export function standings({ evidence, culprits }, rankName) {
  const { sides = [], stack_groups: stacks = [] } = evidence;
  const blamed = new Set(culprits.map((culprit) => culprit.rank));
  const isOdd = (part) => part.count <= blamed.size && part.ranks.every((rank) => blamed.has(rank));
  const block = (part, call, frames) =>
    h(
      "div",
      { class: isOdd(part) ? "side odd" : "side" },
      h("strong", {}, format.plural(part.count, "rank"), isOdd(part) && " (to blame)", call && ` ${call}`),
      h("div", {}, members(part, rankName)),
      stack(frames),
    );
  const titled = (title, blocks) =>
    blocks.length > 0 && [h("h3", {}, title), h("div", { class: "sides" }, blocks)];
  const bySide = [...sides].sort((a, b) => a.count - b.count);
  return [
    titled(
      "The calls that the ranks stand in",
      bySide.map((side) => block(side, callOf(side), stacks.length ? [] : side.stack)),
    ),
    titled(
      "The ranks by their stacks, innermost frame first",
      stacks.map((group) => block(group, null, group.frames)),
    ),
  ];
}

function members({ count, ranks }, rankName) {
  const named = ranks.map((rank, index) => rankName(rank, index ? String(rank) : undefined));
  return [separated(named), count > ranks.length && ` and ${format.count(count - ranks.length)} more`];
}

function callOf(side) {
  if (!("group" in side)) return "past all calls";
  const stated = (key, words) => (side[key] ?? null) !== null && words(side[key]);
  const parts = [
    `in ${side.op ?? "a call"}`,
    stated("bytes", (bytes) => `of ${format.plural(bytes, "byte")}`) ||
      stated("elements", (elements) => `of ${format.plural(elements, "element")}`),
    stated("peer", (peer) => `with rank ${peer}`),
    stated("group", (group) => `in group ${group}`),
    stated("seq", (seq) => `(call ${seq})`),
  ];
  return parts.filter(Boolean).join(" ");
}

// Where the rank stands, and the program's own frames that led there. Libraries' come between.
function stack(frames) {
  const line = (frame) => h("div", { class: IN_LIBRARY.test(frame) ? "code note" : "code" }, frame);
  const telling = frames.filter((frame, index) => !index || !IN_LIBRARY.test(frame)).slice(0, FIRST_FRAMES);
  const short = (frame) => h("div", { class: "code" }, frame.replace(IN_LIBRARY, "…/"));
  const all = frames.length > telling.length && folded(`All ${frames.length} frames`, frames.map(line));
  return [telling.map(short), all];
}
