// The list of jobs, the worst first, and a job's headline.

import { badge, facts, h, note } from "dom";
import * as format from "format";
import { link } from "route";

// Jobs in the list. Past it, the filter finds the rest.
const MAX_JOBS = 100;
const FILTER_FROM_JOBS = 10;

const TONES = {
  stalled: "bad",
  failed: "bad",
  degraded: "warn",
  lost: "warn",
  insufficient_data: "quiet",
  no_data: "quiet",
  healthy: "good",
  finished: "quiet",
};
const ORDER = Object.keys(TONES);

const toneOf = (status) => TONES[status] ?? "quiet";
const statusBadge = (status) => badge(toneOf(status), format.capital(format.words(status)));
const cost = (job) => job.findings[0]?.lost_ratio ?? 0;

export const needsAttention = (job) => ["bad", "warn"].includes(toneOf(job.status));

export function worstFirst(jobs) {
  const severity = (job) => ORDER.indexOf(job.status);
  return [...jobs].sort((a, b) => severity(a) - severity(b) || Math.sign(cost(b)) - Math.sign(cost(a)));
}

export function jobList(jobs, current, filter, onFilter) {
  const matching = jobs.filter((job) => job.job.toLowerCase().includes(filter.toLowerCase()));
  const troubled = jobs.filter(needsAttention).length;
  const search = { type: "search", placeholder: "Filter jobs", "aria-label": "Filter jobs" };
  return [
    h("h2", {}, format.plural(jobs.length, "job"), troubled > 0 && `, ${troubled} to look at`),
    h("input", {
      ...search,
      hidden: jobs.length < FILTER_FROM_JOBS && !filter,
      oninput: (event) => onFilter(event.target.value),
    }),
    h(
      "ul",
      {},
      matching.slice(0, MAX_JOBS).map((job) => jobItem(job, current)),
    ),
    matching.length > MAX_JOBS && note(`${matching.length - MAX_JOBS} more; filter to find them.`),
  ];
}

function jobItem(job, current) {
  const [first] = job.findings;
  const ranks = first?.culprits.map((culprit) => culprit.rank) ?? [];
  const who = ranks.length > 1 ? `: ${ranks.length} ranks` : ranks.length ? `: rank ${ranks[0]}` : "";
  const detail = first
    ? (format.words(first.kind) + who).replace("rank: rank", "rank")
    : format.plural(job.ranks_seen, "rank");
  return h(
    "li",
    {},
    h(
      "a",
      { href: link({ job: job.job }), "aria-current": job.job === current && "page", title: job.verdict },
      h("bdi", {}, job.job),
      h("span", { class: "line" }, statusBadge(job.status), h("small", {}, detail)),
    ),
  );
}

export function headline(report) {
  const { layout, world_size: world, ranks_seen: seen, last_progress_timestamp: progress } = report;
  const axes = ["tp", "cp", "dp", "pp", "ep"].filter((axis) => layout?.[axis] > 1);
  return h(
    "section",
    { class: `card headline ${toneOf(report.status)}` },
    h("div", { class: "line" }, h("h1", {}, h("bdi", {}, report.job)), statusBadge(report.status)),
    h("p", { id: "verdict" }, report.verdict),
    facts([
      [
        "Ranks",
        seen > 0 && format.count(seen) + (world && world !== seen ? ` of ${format.count(world)}` : ""),
      ],
      [
        layout?.guessed.length ? "Layout (guessed)" : "Layout",
        axes.length > 0 && axes.map((axis) => `${axis} ${layout[axis]}`).join(" · "),
      ],
      ["Step time", report.step_seconds && format.seconds(report.step_seconds)],
      ["Steps seen", report.steps_seen > 0 && format.count(report.steps_seen)],
      ["Last progress", progress && format.moment(progress)],
    ]),
  );
}
