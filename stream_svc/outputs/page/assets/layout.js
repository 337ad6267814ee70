// The card of the heat map: its controls, its scale and its legend.

import { card, folded, h, note, table } from "dom";
import { fold, levelsOf } from "fold";
import * as format from "format";
import { HeatMap } from "heatmap";
import { choose, linkWithin } from "route";

const METRICS = {
  slowdown: "Slowdown",
  device_seconds: "Device",
  host_seconds: "Host",
  wait_seconds: "Waiting",
};
const SLOWEST_LISTED = 16;
// The scale spans at least this share, so that a healthy job's small differences stay pale.
const LEAST_SPAN = 0.25;

const maps = new WeakMap();

function settings(report, choices) {
  const levels = levelsOf(report);
  const hasValues = (metric) => report.ranks[metric].some((value) => value !== null);
  const metrics = Object.keys(METRICS);
  const metric = metrics.includes(choices.show) ? choices.show : (metrics.find(hasValues) ?? metrics[0]);
  const level = levels.find((each) => each.key === choices.fold) ?? levels[0];
  return { levels, level, metric, scale: scaleOf(report, metric) };
}

function scaleOf(report, metric) {
  const values = report.ranks[metric].filter((value) => value !== null);
  const highest = values.reduce((a, b) => Math.max(a, b), 0);
  if (metric === "slowdown")
    return { low: 1, high: Math.max(highest, 1 + LEAST_SPAN), format: format.excess };
  const low = values.reduce((a, b) => Math.min(a, b), highest);
  const span = LEAST_SPAN * (report.step_seconds ?? highest);
  return { low, high: Math.max(highest, low + span, 1e-9), format: format.seconds };
}

function switcher(label, options, current, linkTo) {
  const option = ([key, text]) =>
    h("a", { href: linkTo(key), "aria-current": key === current && "true" }, text);
  return h("span", { class: "switch", role: "group", "aria-label": label }, options.map(option));
}

function slowestRanks({ job, ranks }, metric) {
  const rows = ranks.rank
    .map((_, row) => row)
    .sort((a, b) => (ranks[metric][b] ?? 0) - (ranks[metric][a] ?? 0));
  const time = (name) => [METRICS[name], (row) => format.seconds(ranks[name][row]), "number"];
  const columns = [
    ["Rank", (row) => h("a", { href: linkWithin(job, { rank: ranks.rank[row] }) }, ranks.rank[row])],
    ["Where", (row) => format.place({ node: ranks.node[row], device: ranks.device[row] })],
    ["State", (row) => ranks.state[row]],
    [METRICS.slowdown, (row) => format.excess(ranks.slowdown[row]), "number"],
    ...["device_seconds", "host_seconds", "wait_seconds"].map(time),
  ];
  return table(columns, rows.slice(0, SLOWEST_LISTED));
}

export function layoutCard(report, choices) {
  if (!report.ranks.rank.length) return card("layout", "Ranks");
  const { levels, level, metric, scale } = settings(report, choices);
  const folds = levels.map(({ key, label }) => [key, label]);
  const legend = h(
    "span",
    { class: "legend" },
    h("span", {}, scale.format(scale.low), h("i", { class: "ramp" }), scale.format(scale.high)),
    h("span", {}, h("i", { class: "culprit" }), "culprit"),
    h("span", {}, h("i", { class: "unknown" }), "silent or unknown"),
  );
  const meaning =
    metric === "slowdown" ? "Own time over that of like peers" : `${METRICS[metric]} time in a step`;
  return card(
    "layout",
    report.layout
      ? `Parallel layout${report.layout.guessed.length ? " (guessed)" : ""}`
      : "Ranks (the layout is not known)",
    h(
      "div",
      { class: "controls" },
      switcher("Fold", folds, level.key, (key) => linkWithin(report.job, { fold: key })),
      switcher("Show", Object.entries(METRICS), metric, (key) => linkWithin(report.job, { show: key })),
    ),
    h("canvas", {
      "data-own": true,
      tabindex: 0,
      role: "img",
      "aria-label": "Heat map. Arrow keys choose a rank.",
    }),
    h("div", { class: "controls" }, h("output", { "data-own": true }), legend),
    folded(
      "The highest, as a table",
      note(`${meaning}, as a median of recent steps. A folded cell shows its highest rank.`),
      slowestRanks(report, metric),
    ),
  );
}

// After the card is in the document, since the drawing depends on its width.
export function drawLayout(report, choices, rank) {
  const canvas = document.querySelector("#layout canvas");
  if (!canvas) return;
  if (!maps.has(canvas)) maps.set(canvas, new HeatMap(canvas, document.querySelector("#layout output")));
  const { level, metric, scale } = settings(report, choices);
  const onPick = (picked) => choose(report.job, { rank: picked });
  maps.get(canvas).draw({ grid: fold(report, level, metric), scale, rank, onPick });
}
