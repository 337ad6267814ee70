// The job's step time, with its incidents marked.

import { LEFT, quantile, timeAxes } from "chart";
import { card, h, render, switcher } from "dom";
import { inBrief, isAboutCode, isStop, toneOfFinding } from "findings";
import * as format from "format";
import { linkWithin } from "route";

const PLOT_HEIGHT = 140;
// Incidents are named in rows above the plot. One that finds no room is marked without its name.
const [MAX_LANES, LANE_HEIGHT, CHARACTER_WIDTH] = [3, 16, 6.4];

const SPANS = { whole: "Whole job", latest: "Latest steps" };
const spanOf = (choices) => (choices.steps === "latest" ? "latest" : "whole");

export function timelineCard(report, timeline, choices) {
  const { latest, whole } = timeline ?? {};
  if (!(latest?.step.length > 1)) return card("steps", "Step time");
  const series = timeline[spanOf(choices)];
  const figures = [
    h("b", {}, format.seconds(latest.mean_seconds.at(-1))),
    ` in step ${latest.step.at(-1)}`,
    ` · median ${format.seconds(quantile(series.mean_seconds, 0.5))}`,
    ` · longest ${format.seconds(Math.max(...series.longest_seconds))}`,
  ];
  const linkTo = (steps) => linkWithin(report.job, { steps });
  return card(
    "steps",
    "Step time",
    h(
      "div",
      { class: "controls" },
      h("span", { class: "note" }, figures),
      whole.steps[0] > 1 && switcher("Steps", Object.entries(SPANS), spanOf(choices), linkTo),
    ),
    h("figure", { "data-own": true }),
  );
}

// Those with a course in time, as {finding, from, to}. An open one lasts to the chart's end.
function spells({ findings, cleared_findings: cleared }) {
  return [...findings, ...cleared]
    .filter((finding) => !isAboutCode(finding) && finding.kind !== "algorithm")
    .map((finding) => {
      const to = finding.until ? format.unix(finding.until) : Infinity;
      return { finding, from: format.unix(finding.since), to };
    })
    .filter((spell) => spell.from <= spell.to);
}

// Gives each spell its place from `left` to `right`, and its name a `lane` and a `start` if there is room.
function placed(shown, x, width) {
  const lanes = [];
  return shown.map(({ finding, from, to }) => {
    const [left, name] = [Math.min(x(from), width - 4), inBrief(finding)];
    const right = Math.max(x(to), left + 3);
    const start = Math.max(Math.min(left + 3, width - name.length * CHARACTER_WIDTH), 0);
    const taken = [Math.min(start, left), Math.max(start + name.length * CHARACTER_WIDTH, right)];
    let lane = lanes.findIndex((each) => each.every(([a, b]) => b < taken[0] || a > taken[1]));
    if (lane < 0 && lanes.length < MAX_LANES) lane = lanes.push([]) - 1;
    lanes[lane]?.push(taken);
    return { finding, name, left, right, start, lane };
  });
}

function mark({ finding, name, left, right, start, lane }, top, floor) {
  const y = lane < 0 ? top : lane * LANE_HEIGHT;
  return h(
    "g",
    { class: `incident ${toneOfFinding(finding)}` },
    h("title", {}, `${format.moment(finding.since)}: ${finding.summary}`),
    h("rect", { x: left, y, width: right - left, height: floor - y }),
    lane >= 0 && h("text", { x: start, y: y + 12 }, name),
  );
}

// Each point is level over its own time. The line breaks where the job did not step for long.
function staircase(series, values, x, { y, fits }) {
  const { start_timestamp: starts, end_timestamp: ends } = series;
  const gaps = starts.slice(1).map((start, index) => start - ends[index]);
  const longGap = 5 * Math.max(quantile(gaps, 0.5), quantile(series.mean_seconds, 0.5));
  const joins = (index) => gaps[index - 1] <= longGap && fits(values[index - 1]);
  // Nodes' clocks differ, so a point may seem to begin before the one before it has ended.
  let reached = 0;
  const onward = (time) => (reached = Math.max(reached, x(time)));
  const part = (value, index) =>
    fits(value)
      ? `${joins(index) ? "L" : "M"}${onward(starts[index])} ${y(value)}H${onward(ends[index])}`
      : "";
  return values.map(part).join("");
}

// After the card is in the document, since the drawing depends on its width.
export function drawTimeline(report, timeline, choices) {
  const figure = document.querySelector("#steps figure");
  if (!figure) return;
  const [series, width, all] = [timeline[spanOf(choices)], figure.clientWidth, spells(report)];
  const stops = all.filter((spell) => isStop(spell.finding));
  const first = Math.min(...series.start_timestamp);
  const last = Math.max(
    ...series.end_timestamp,
    ...stops.map((spell) => spell.from + (spell.finding.lost_seconds ?? 0)),
  );
  const x = (time) =>
    LEFT + (width - LEFT - 1) * Math.min(Math.max((time - first) / (last - first || 1), 0), 1);
  const marks = placed(
    all.filter((spell) => spell.to > first && spell.from <= last),
    x,
    width,
  );
  const top = 8 + LANE_HEIGHT * (Math.max(-1, ...marks.map((each) => each.lane)) + 1);
  const [height, isMerged] = [top + PLOT_HEIGHT, series.steps[0] > 1];
  const ends = [format.moment(first), format.moment(last, first)];
  const axes = timeAxes({ width, height, top, lines: [series.mean_seconds, series.longest_seconds], ends });
  const line = (kind) => h("path", { class: kind, d: staircase(series, series[`${kind}_seconds`], x, axes) });
  const middle = (index) => x((series.start_timestamp[index] + series.end_timestamp[index]) / 2);
  const described = ["Step time over time", ...marks.slice(0, 8).map((each) => each.name)].join("; ");
  const chart = h(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": described },
    marks.map((each) => mark(each, top, axes.y(0))),
    axes.frame,
    isMerged && line("longest"),
    line("mean"),
    axes.beyond(series.longest_seconds, middle),
  );
  const merged = `Each point is the mean of ${series.steps[0]} steps; the pale line is their longest.`;
  render(figure, chart, isMerged && h("small", {}, merged));
}
