// One rank's device, host and waiting time against its peers', step by step.

import { LEFT, timeAxes } from "chart";
import { card, h, note } from "dom";
import { positionOf, slowStages } from "fold";
import * as format from "format";
import { choose } from "route";

const WITH_KERNELS = { device_seconds: "Device time", host_seconds: "Host time" };
const WITHOUT_KERNELS = { own_seconds: "Own time" };
const LINES = { own: "this rank", peers: "median of like peers", stages: "median of the other stages" };
const [WIDTH, HEIGHT, TOP] = [340, 132, 8];

const culpritsOf = (findings) => findings.flatMap((finding) => finding.culprits.map((each) => each.rank));

// A culprit, else a rank of a slow stage. Without either, `current` stays, since noise decides who is highest.
export function rankOfInterest(report, current) {
  const { ranks } = report;
  const stages = slowStages(report);
  const suspects = [
    ...culpritsOf(report.findings),
    ...ranks.rank.filter((_, row) => stages.has(ranks.stage[row])),
  ];
  if ((suspects.length ? suspects : ranks.rank).includes(current)) return current;
  const highest = ranks.slowdown.reduce((best, value, row) => (value > ranks.slowdown[best] ? row : best), 0);
  const former = culpritsOf(report.cleared_findings).find((rank) => ranks.rank.includes(rank));
  return suspects[0] ?? former ?? ranks.rank[highest];
}

// `lines` has the values of each of LINES that is shown.
function chart(title, steps, lines) {
  const known = Object.values(lines).map((values) => values.filter((value) => value !== null));
  const latest = lines.own.findLastIndex((value) => value !== null);
  const other = lines.stages ? ["other stages", lines.stages] : ["peers", lines.peers];
  const figures = latest >= 0 && [
    h("b", {}, format.seconds(lines.own[latest])),
    ` ${other[0]} ${format.seconds(other[1][latest])}`,
  ];
  const caption = h("figcaption", {}, title, h("span", {}, figures));
  if (!known.flat().length) return h("figure", {}, caption, note("This input does not show it."));

  const ends = [`step ${steps[0]}`, steps.at(-1)];
  const { y, frame, fits, beyond } = timeAxes({ width: WIDTH, height: HEIGHT, top: TOP, lines: known, ends });
  const x = (index) => LEFT + (WIDTH - LEFT - 4) * (steps.length > 1 ? index / (steps.length - 1) : 0.5);
  const line = ([kind, values]) => {
    // `h0` draws a dot where a value has no neighbour.
    const point = (value, index) =>
      fits(value) ? `${fits(values[index - 1]) ? "L" : "M"}${x(index)} ${y(value)}h0` : "";
    return h("path", { class: values.length > 1 ? kind : `${kind} dot`, d: values.map(point).join("") });
  };
  const svg = h(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}, step by step` },
    frame,
    Object.entries(lines).reverse().map(line),
    beyond(lines.own, x),
  );
  return h("figure", {}, caption, svg);
}

function charts(steps, inSlowStage) {
  const sources = { own: steps, peers: steps.peers, ...(inSlowStage && { stages: steps.other_stages }) };
  const hasKernels = steps.device_seconds.some((value) => value !== null);
  const parts = { ...(hasKernels ? WITH_KERNELS : WITHOUT_KERNELS), wait_seconds: "Waiting for others" };
  const linesOf = (key) =>
    Object.fromEntries(Object.entries(sources).map(([kind, each]) => [kind, each[key]]));
  const entry = (kind) => h("span", {}, h("i", { class: kind }), LINES[kind]);
  return [
    h(
      "div",
      { class: "charts", "data-key": "charts" },
      Object.entries(parts).map(([key, title]) => chart(title, steps.steps, linesOf(key))),
    ),
    h("div", { class: "legend", "data-key": "legend" }, Object.keys(sources).map(entry)),
  ];
}

function whyNoSteps(report, rank, size, live) {
  if (rank >= size) return `This job has no rank ${rank}: its highest is ${size - 1}.`;
  if (!report.ranks.rank.includes(rank)) return "This rank has given no data.";
  const isLeftOut = !live && report.steps_seen > 0;
  return `No steps of this rank.${isLeftOut ? " A saved page holds those of the suspects and the slowest only." : ""}`;
}

export function rankCard(report, rank, steps, live) {
  const { ranks, layout } = report;
  if (rank === undefined || !ranks.rank.length) return card("rank", "Rank");
  const size = [...ranks.rank, ...culpritsOf(report.findings)].reduce(
    (a, b) => Math.max(a, b + 1),
    report.world_size ?? 0,
  );
  const row = ranks.rank.indexOf(rank);
  const where = format.place({ node: ranks.node[row], device: ranks.device[row] });
  const position = layout && !layout.guessed.length && positionOf(layout, rank);
  const about = row < 0 ? [] : [where, position, live && ranks.state[row]];
  const inSlowStage = slowStages(report).has(ranks.stage[row]) && Boolean(steps?.other_stages);
  const goTo = h("input", {
    type: "number",
    min: 0,
    max: 999_999_999,
    value: rank,
    onchange: ({ target }) =>
      target.value && target.reportValidity() && choose({ rank: target.valueAsNumber }),
  });
  const against = inSlowStage ? "the other stages" : "its peers";
  return card(
    "rank",
    rank < size ? `Rank ${rank} against ${against}` : "No such rank",
    h(
      "div",
      { class: "controls" },
      h("bdi", { class: "note" }, about.filter(Boolean).join(" · ")),
      h("label", {}, "Go to rank ", goTo),
    ),
    steps?.steps.length ? charts(steps, inSlowStage) : h("p", {}, whyNoSteps(report, rank, size, live)),
  );
}
