// The view of one job: what it loads, and its parts, the most urgent first.

import { card, facts, h, render } from "dom";
import { clearedFindings, kernelFindings, openFindings } from "findings";
import * as format from "format";
import { statusBadge, toneOf } from "jobs";
import { drawLayout, layoutCard } from "layout";
import { rankCard, rankOfInterest } from "rank";
import { chosen, incidentsLink, isPinned, partLink } from "route";
import { sharesCard } from "shares";
import { source } from "source";
import { advice, blindSpots, collectives, ingest, otherEvidence } from "tables";
import { drawTimeline, timelineCard } from "timeline";

// The page stays with the job that it chose for as long as that exists, even if another becomes worse.
async function load(choices, jobs) {
  const isListed = (name) => jobs.some((each) => each.job === name);
  const stays = choices.job !== undefined && (isListed(choices.job) || !isPinned("job"));
  const job = stays ? choices.job : jobs[0]?.job;
  const report = isListed(job) ? await source.report(job) : null;
  if (!report) return { job, rank: choices.rank };
  const asked = choices.rank !== undefined && !isPinned("rank");
  const rank = asked ? choices.rank : rankOfInterest(report, stays ? choices.rank : undefined);
  const hasSteps = report.steps_seen > 0 && report.ranks.rank.includes(rank);
  const namesNode = report.findings.some((finding) => finding.culprits.some((culprit) => culprit.node));
  const [timeline, steps, records] = await Promise.all([
    source.timeline(job),
    hasSteps ? source.rankSteps(job, rank) : null,
    source.live && namesNode ? source.cards() : null,
  ]);
  return { job, report, rank, timeline, steps, records };
}

function headline(report) {
  const { job, layout, world_size: world, ranks_seen: seen, last_progress_timestamp: progress } = report;
  const axes = ["tp", "cp", "dp", "pp", "ep"].filter((axis) => layout?.[axis] > 1);
  const earlier = report.cleared_findings.length;
  return h(
    "section",
    { class: `card headline ${toneOf(report)}` },
    h("div", { class: "line" }, h("h1", {}, h("bdi", {}, job)), statusBadge(report)),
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
      ["Goodput", report.goodput && format.percent(report.goodput.ratio)],
      ["Steps seen", report.steps_seen > 0 && format.count(report.steps_seen)],
      ["Last progress", progress && format.moment(progress)],
      ["Earlier", earlier > 0 && partLink(job, "cleared", format.plural(earlier, "incident"))],
    ]),
  );
}

function noJob(job) {
  if (job === undefined) {
    const text = "The service is running and holds no job now. `stream-svc doctor` checks its sources.";
    return card("empty", "No jobs", h("p", {}, text));
  }
  const past = source.live && incidentsLink({ job }, "See its incidents.");
  return card("empty", "No such job", h("p", {}, h("bdi", {}, job), " is not known, or has expired. ", past));
}

function draw(parent, { job, report, rank, timeline, steps, records }) {
  if (!report) return render(parent, noJob(job));
  const choices = chosen();
  const parts = [
    headline(report),
    openFindings(report, records),
    kernelFindings(report),
    blindSpots(report),
    h("div", { class: "beside" }, timelineCard(report, timeline, choices), sharesCard(report)),
    layoutCard(report, choices),
    rankCard(report, rank, steps, source.live),
    clearedFindings(report, source.live),
    advice(report),
    collectives(report),
    otherEvidence(report),
    ingest(report, source.live),
  ];
  render(parent, h("div", { "data-key": `job ${job}` }, parts));
  drawLayout(report, choices, rank);
  drawTimeline(report, timeline, choices);
}

export const jobView = { title: "Jobs", load, draw };
