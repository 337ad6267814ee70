// The list of jobs, the worst first.

import { badge, h, note } from "dom";
import { inBrief } from "findings";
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

const cost = (job) => job.findings[0]?.lost_ratio ?? 0;
// A job's end mends neither a slow card nor a kernel.
const leftOpen = (job) =>
  job.status === "finished" && job.findings.some((each) => each.confidence === "high");

export const toneOf = (job) => (leftOpen(job) ? "warn" : (TONES[job.status] ?? "quiet"));
export const needsAttention = (job) => ["bad", "warn"].includes(toneOf(job));
export const statusBadge = (job) =>
  badge(toneOf(job), leftOpen(job) ? "Finished, with findings" : format.capital(format.words(job.status)));

export function worstFirst(jobs) {
  const severity = (job) => ORDER.indexOf(leftOpen(job) ? "lost" : job.status);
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

// On a narrow screen the list is a row that scrolls.
export function showCurrentJob(parent) {
  const [list, item] = [parent.querySelector("ul"), parent.querySelector("[aria-current]")];
  if (item) list.scrollLeft += item.getBoundingClientRect().left - list.getBoundingClientRect().left;
}

function jobItem(job, current) {
  const [first] = job.findings;
  const detail = first ? inBrief(first) : format.plural(job.ranks_seen, "rank");
  return h(
    "li",
    { "data-key": job.job },
    h(
      "a",
      { href: link({ job: job.job }), "aria-current": job.job === current && "page", title: job.verdict },
      h("bdi", {}, job.job),
      h("span", { class: "line" }, statusBadge(job), h("small", {}, detail)),
    ),
  );
}
