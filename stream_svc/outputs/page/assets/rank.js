// One rank's device, host and waiting time against its peers', step by step.

import { card, h, note } from "dom";
import { positionOf } from "fold";
import * as format from "format";
import { choose } from "route";

const PARTS = {
  device_seconds: "Device time",
  host_seconds: "Host time",
  wait_seconds: "Waiting for others",
};
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [340, 132, 52, 8, 20];

// The first culprit, else the rank that stands highest above its peers.
export function rankOfInterest({ findings, ranks }) {
  const culprit = findings.find((finding) => finding.culprits.length)?.culprits[0];
  const highest = ranks.slowdown.reduce((best, value, row) => (value > ranks.slowdown[best] ? row : best), 0);
  return culprit?.rank ?? ranks.rank[highest];
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * unit >= value) * unit;
}

function chart(title, steps, own, peers) {
  const known = [...own, ...peers].filter((value) => value !== null);
  const latest = own.findLastIndex((value) => value !== null);
  const figures = latest >= 0 && [
    h("b", {}, format.seconds(own[latest])),
    ` peers ${format.seconds(peers[latest])}`,
  ];
  const caption = h("figcaption", {}, title, h("span", {}, figures));
  if (!known.length) return h("figure", {}, caption, note("This input does not show it."));

  const top = roundedUp(Math.max(...known, 1e-6) * 1.05);
  const x = (index) => LEFT + (WIDTH - LEFT - 4) * (steps.length > 1 ? index / (steps.length - 1) : 0.5);
  const y = (value) => HEIGHT - BOTTOM - ((HEIGHT - BOTTOM - TOP) * Math.max(value, 0)) / top;
  const line = (values, kind) => {
    // `h0` draws a dot where a value has no neighbour.
    const point = (value, index) =>
      value === null ? "" : `${(values[index - 1] ?? null) === null ? "M" : "L"}${x(index)} ${y(value)}h0`;
    return h("path", { class: values.length > 1 ? kind : `${kind} dot`, d: values.map(point).join("") });
  };
  const rule = (value) => [
    h("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    h("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, format.seconds(value)),
  ];
  const svg = h(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}, step by step` },
    [0, top / 2, top].map(rule),
    h("text", { x: LEFT, y: HEIGHT - 4 }, `step ${steps[0]}`),
    h("text", { x: WIDTH, y: HEIGHT - 4, "text-anchor": "end" }, steps.at(-1)),
    line(peers, "peers"),
    line(own, "own"),
  );
  return h("figure", {}, caption, svg);
}

export function rankCard(report, rank, history, live) {
  if (rank === undefined) return card("rank", "Rank");
  const { ranks, layout } = report;
  const row = ranks.rank.indexOf(rank);
  const where = format.place({ node: ranks.node[row], device: ranks.device[row] });
  const position = layout && !layout.guessed.length && positionOf(layout, rank);
  const about = row < 0 ? [] : [where, position, live && ranks.state[row]];
  const goTo = h("input", {
    type: "number",
    min: 0,
    placeholder: "Go to rank",
    "aria-label": "Go to rank",
    onchange: ({ target }) => target.value && choose(report.job, { rank: target.value }),
  });
  const legend = h(
    "span",
    { class: "legend" },
    h("span", {}, h("i", { class: "own" }), "this rank"),
    h("span", {}, h("i", { class: "peers" }), "median of like peers"),
    goTo,
  );
  const charts = () =>
    Object.entries(PARTS).map(([key, title]) =>
      chart(title, history.steps, history[key], history.peers[key]),
    );
  const missing = live ? "" : " A saved page holds the steps of the suspects and the slowest ranks only.";
  return card(
    "rank",
    `Rank ${rank} against its peers`,
    h("div", { class: "controls" }, h("bdi", { class: "note" }, about.filter(Boolean).join(" · ")), legend),
    history?.steps.length
      ? h("div", { class: "charts" }, charts())
      : note(`No steps of this rank.${missing}`),
  );
}
