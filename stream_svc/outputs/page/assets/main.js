// Keeps the page up to date, and says so when it cannot.

import { card, h, render } from "dom";
import { clearedFindings, kernelFindings, openFindings } from "findings";
import * as format from "format";
import { headline, jobList, needsAttention, worstFirst } from "jobs";
import { drawLayout, layoutCard } from "layout";
import { rankCard, rankOfInterest } from "rank";
import { chosen } from "route";
import { source } from "source";
import { advice, collectives, ingest, otherEvidence } from "tables";

const REFRESH_MS = 2000;

const byId = (id) => document.getElementById(id);
let shown = null; // {jobs, job, report, rank, history, at}
let filter = "";
let turn = 0;
let timer;

async function load() {
  const choices = chosen();
  const jobs = worstFirst(await source.jobs());
  const job = choices.job ?? jobs[0]?.job;
  const report = jobs.some((each) => each.job === job) ? await source.report(job) : null;
  const rank = report ? (choices.rank ?? defaultRank(report)) : undefined;
  const hasSteps = report?.steps_seen > 0 && report.ranks.rank.includes(rank);
  const history = hasSteps ? await source.history(job, rank) : null;
  return { jobs, job, report, rank, history, at: Date.now() / 1000 };
}

// With no culprit, noise decides who is highest; stay with one rank rather than jump at each update.
function defaultRank(report) {
  const stays = shown?.job === report.job && !report.findings.some((finding) => finding.culprits.length);
  return (stays ? shown.rank : undefined) ?? rankOfInterest(report);
}

function jobView({ job, report, rank, history }) {
  if (job === undefined) {
    const text = "The service is running and has read no job yet. `stream-svc doctor` checks its sources.";
    return card("empty", "No jobs", h("p", {}, text));
  }
  if (!report)
    return card("empty", "No such job", h("p", {}, h("bdi", {}, job), " is not known, or has expired."));
  return h(
    "div",
    { "data-key": job },
    headline(report),
    openFindings(report),
    kernelFindings(report),
    layoutCard(report, chosen()),
    rankCard(report, rank, history, source.live),
    clearedFindings(report),
    advice(report),
    collectives(report),
    otherEvidence(report),
    ingest(report, source.live),
  );
}

function draw() {
  if (!shown) return;
  const onFilter = (text) => {
    filter = text;
    draw();
  };
  render(byId("jobs"), jobList(shown.jobs, shown.job, filter, onFilter));
  render(byId("job"), jobView(shown));
  if (shown.report) drawLayout(shown.report, chosen(), shown.rank);
}

function showConnection(failure) {
  const updated = shown && format.moment(shown.at);
  const age = shown ? `What you see is from ${updated}.` : "";
  const troubled = shown?.jobs.filter(needsAttention).length;
  document.body.classList.toggle("stale", Boolean(failure));
  byId("offline").hidden = !failure;
  render(byId("offline"), failure && `No answer from the server (${failure.message}). ${age} Still trying.`);
  render(byId("freshness"), !source.live ? "Saved report" : failure ? "Not connected" : `Live · ${updated}`);
  const sign = failure ? "(offline)" : troubled ? `(${troubled})` : "";
  document.title = [sign, shown?.job && `${shown.job} ·`, "stream-svc"].filter(Boolean).join(" ");
}

// Only the latest turn may draw, so that a slow answer cannot undo a later choice.
async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  const outcome = await load().then(
    (loaded) => ({ loaded }),
    (failure) => ({ failure }),
  );
  if (mine !== turn) return;
  if (source.live) timer = setTimeout(refresh, REFRESH_MS);
  shown = outcome.loaded ?? shown;
  showConnection(outcome.failure);
  draw();
}

byId("jobs").hidden = !source.live;
addEventListener("hashchange", refresh);
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
