// Findings: who, why, since when, at what cost, and what to do.

import { MAX_ROWS, badge, card, facts, folded, foldedLazily, h, note, omitted } from "dom";
import { evidenceOf, standings } from "evidence";
import * as format from "format";
import { incidentsLink, rankLink } from "route";

// Findings shown in full. A slow node gives one for each card, and the rest are folded.
const MAX_OPEN = 3;
const MAX_CULPRITS = 8;
const MAX_KERNEL_FINDINGS = 50;

export const isAboutCode = (finding) => ["kernel_error", "assemble_overlap"].includes(finding.kind);
export const isStop = (finding) => ["stall", "crash"].includes(finding.kind);
export const toneOfFinding = (finding) =>
  finding.confidence === "low" ? "quiet" : isStop(finding) ? "bad" : "warn";

// A few words, for a list or a chart.
export function inBrief({ kind, culprits, stage, detail }) {
  const [name, [first]] = [format.words(kind), culprits];
  if (culprits.length > 1) return `${name}: ${culprits.length} ranks`;
  if (first) return kind === "slow_rank" ? `${name} ${first.rank}` : `${name}: rank ${first.rank}`;
  if (kind === "slow_stage") return `${name} ${stage}`;
  return detail ? `${name}: ${format.words(detail)}` : name;
}

const kindBadge = (finding, tone = toneOfFinding(finding)) =>
  badge(tone, format.capital(format.words(finding.kind)));

// Without a job, ranks have no chart to link to.
const rankNames =
  (job) =>
  (rank, text = `rank ${rank}`) =>
    job === undefined ? text : rankLink(job, rank, text);

function culprits(finding, rankName) {
  const all = finding.culprits;
  const one = (culprit) =>
    h("div", {}, rankName(culprit.rank), " ", h("bdi", { class: "place" }, format.place(culprit)));
  return all.length > 0 && [all.slice(0, MAX_CULPRITS).map(one), omitted(all.length - MAX_CULPRITS)];
}

function cost(finding) {
  const lost = finding.lost_seconds >= 1 && format.seconds(finding.lost_seconds);
  if (isStop(finding)) return lost && `${lost} of standstill`;
  if (finding.lost_ratio === undefined) return lost;
  return `${format.percent(finding.lost_ratio)} of step time${lost ? `, ${lost} in all` : ""}`;
}

// Nobody drains a card on one finding: they ask whether it was slow before.
function record(finding, records) {
  if (!records || finding.culprits.length !== 1 || !["slow_rank", "stall"].includes(finding.kind)) return [];
  const [{ node, device }] = finding.culprits;
  const isCharged = (each) => [device, null].includes(each.device) && finding.cause in each.causes;
  const found = records.cards.find((each) => each.node === node && isCharged(each));
  if (!found) return [];
  const text = `${format.plural(found.incidents, "incident")} in ${format.plural(found.jobs, "job")}`;
  const title = found.device === null ? "This node's record" : "This card's record";
  return [title, incidentsLink({ node, device: found.device }, text)];
}

function account(finding, rankName, records) {
  const { evidence, cause, detail } = finding;
  const why = [cause, detail].filter(Boolean).map(format.words).join(": ");
  const said = [
    ["Where", culprits(finding, rankName)],
    ["Source", evidence.source],
    ["Stage", finding.stage],
    ["Group", finding.group && format.groups(evidence.group_role, [finding.group], evidence.group_count)],
    ["Cause", why || null],
    ["Cost", cost(finding)],
    [finding.kind === "crash" ? "At" : "Since", finding.since && format.moment(finding.since)],
    ["Until", finding.until && format.moment(finding.until)],
    ["Confidence", finding.confidence],
    record(finding, records),
  ];
  return [
    facts(said, "facts large"),
    finding.kind === "crash" && evidence.error && h("p", { class: "code error" }, evidence.error),
    finding.action && h("p", { class: "action" }, h("strong", {}, "What to do: "), finding.action),
    standings(finding, rankName),
  ];
}

function findingBlock(report, finding, records) {
  const rankName = rankNames(report.job);
  return h(
    "article",
    { class: "finding", "data-key": finding.id },
    h("p", {}, kindBadge(finding), " ", !report.verdict.includes(finding.summary) && finding.summary),
    account(finding, rankName, records),
    folded("Evidence", evidenceOf(finding, rankName)),
  );
}

// One of a long list. `job` is given where its ranks can be charted, and `more` joins its first line.
export function episode(finding, job, ...more) {
  const key = JSON.stringify([finding.job ?? job, finding.id, finding.since]);
  const { since, until } = finding;
  const when = `${format.moment(since)}${since && until ? `, for ${format.lasted(since, until)}` : ""}`;
  const rankName = rankNames(job);
  return h(
    "article",
    { class: "episode", "data-key": key },
    h(
      "div",
      { class: "line" },
      kindBadge(finding, until && "quiet"),
      h("span", { class: "note" }, when),
      more,
    ),
    h("p", {}, finding.summary),
    foldedLazily(key, "Details", () => [account(finding, rankName), evidenceOf(finding, rankName)]),
  );
}

const episodes = (job, findings) => [
  findings.slice(0, MAX_ROWS).map((finding) => episode(finding, job)),
  omitted(findings.length - MAX_ROWS),
];

export function openFindings(report, records) {
  const findings = report.findings.filter((finding) => !isAboutCode(finding));
  const rest = findings.slice(MAX_OPEN);
  return card(
    "findings",
    "Findings",
    findings.slice(0, MAX_OPEN).map((finding) => findingBlock(report, finding, records)),
    rest.length > 0 && folded(format.plural(rest.length, "more finding"), episodes(report.job, rest)),
  );
}

export function kernelFindings(report) {
  const findings = report.findings.filter(isAboutCode);
  return card(
    "kernels",
    "Kernel findings",
    findings.slice(0, MAX_KERNEL_FINDINGS).map((finding) => findingBlock(report, finding)),
    omitted(findings.length - MAX_KERNEL_FINDINGS),
  );
}

export function clearedFindings({ job, cleared_findings: findings }, live) {
  const rest = findings.slice(MAX_OPEN);
  return card(
    "cleared",
    "Earlier, and now over",
    episodes(job, findings.slice(0, MAX_OPEN)),
    rest.length > 0 && folded(format.plural(rest.length, "more incident"), episodes(job, rest)),
    live && findings.length > 0 && note(incidentsLink({ job }, "All incidents of this job")),
  );
}
