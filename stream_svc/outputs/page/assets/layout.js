// The card of the heat map: its controls, its scale and its legend.

import { card, folded, h, note, switcher, table } from "dom";
import { fold, levelsOf, slowStages, valuesOf } from "fold";
import * as format from "format";
import { HeatMap } from "heatmap";
import { choose, linkWithin, rankLink } from "route";

const METRICS = {
  slowdown: "Slowdown",
  own_seconds: "Own",
  device_seconds: "Device",
  host_seconds: "Host",
  wait_seconds: "Waiting",
};
const SLOWEST_LISTED = 16;
// The scale spans at least this share, so that a healthy job's small differences stay pale.
const LEAST_SPAN = 0.25;

const maps = new WeakMap();

const hasValues = (report, metric) => valuesOf(report, metric).some((value) => value !== null);

function settings(report, choices) {
  const levels = levelsOf(report);
  const metrics = Object.keys(METRICS).filter((metric) => hasValues(report, metric));
  const metric = metrics.includes(choices.show) ? choices.show : (metrics[0] ?? "slowdown");
  const level = levels.find((each) => each.key === choices.fold) ?? levels[0];
  return { levels, level, metrics, metric, scale: scaleOf(report, metric) };
}

function scaleOf(report, metric) {
  const values = valuesOf(report, metric).filter((value) => value !== null);
  const highest = values.reduce((a, b) => Math.max(a, b), 0);
  if (metric === "slowdown")
    return { low: 1, high: Math.max(highest, 1 + LEAST_SPAN), format: format.excess };
  const low = values.reduce((a, b) => Math.min(a, b), highest);
  const span = LEAST_SPAN * (report.step_seconds ?? highest);
  return { low, high: Math.max(highest, low + span, 1e-9), format: format.seconds };
}

function slowestRanks(report, metric) {
  const [{ job, ranks }, values, slowdown] = [report, valuesOf(report, metric), valuesOf(report, "slowdown")];
  const rows = ranks.rank.map((_, row) => row).sort((a, b) => (values[b] ?? 0) - (values[a] ?? 0));
  const time = (name) => [METRICS[name], (row) => format.seconds(ranks[name][row]), "number"];
  const columns = [
    ["Rank", (row) => rankLink(job, ranks.rank[row]), "whole"],
    ["Where", (row) => format.place({ node: ranks.node[row], device: ranks.device[row] })],
    ["State", (row) => ranks.state[row], "whole"],
    [METRICS.slowdown, (row) => format.excess(slowdown[row]), "number"],
    ...Object.keys(METRICS)
      .filter((name) => name !== "slowdown" && hasValues(report, name))
      .map(time),
  ];
  return table(columns, rows.slice(0, SLOWEST_LISTED), (row) => ranks.rank[row]);
}

export function layoutCard(report, choices) {
  if (!report.ranks.rank.length) return card("layout", "Ranks");
  const { levels, level, metrics, metric, scale } = settings(report, choices);
  const hasSlowStage = slowStages(report).size > 0;
  const shows = metrics.map((key) => [key, METRICS[key]]);
  const folds = levels.map(({ key, label }) => [key, label]);
  const legend = h(
    "span",
    { class: "legend" },
    h("span", {}, scale.format(scale.low), h("i", { class: "ramp" }), scale.format(scale.high)),
    h("span", {}, h("i", { class: "culprit" }), "culprit"),
    hasSlowStage && h("span", {}, h("i", { class: "stage" }), "slow stage"),
    h("span", {}, h("i", { class: "unknown" }), "silent or unknown"),
  );
  const peers = `like peers${hasSlowStage ? " (for a slow stage, of the other stages)" : ""}`;
  const meaning =
    metric === "slowdown" ? `Own time over that of ${peers}` : `${METRICS[metric]} time in a step`;
  return card(
    "layout",
    report.layout
      ? `Parallel layout${report.layout.guessed.length ? " (guessed)" : ""}`
      : "Ranks (the layout is not known)",
    h(
      "div",
      { class: "controls" },
      switcher("Fold", folds, level.key, (key) => linkWithin(report.job, { fold: key })),
      switcher("Show", shows, metric, (key) => linkWithin(report.job, { show: key })),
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
  const onPick = (picked) => choose({ rank: picked });
  maps.get(canvas).draw({ grid: fold(report, level, metric), scale, rank, onPick });
}
