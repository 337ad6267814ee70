// Findings: who, why, since when, at what cost, and what to do.

import { badge, card, facts, folded, h, omitted, table } from "dom";
import * as format from "format";
import { linkWithin } from "route";

// Findings shown in full. A slow node gives one for each card, and the rest go into a table.
const MAX_OPEN = 3;
const MAX_CULPRITS = 8;
const MAX_KERNEL_FINDINGS = 50;

const isAboutCode = (finding) => ["kernel_error", "assemble_overlap"].includes(finding.kind);
const rankLink = (job, rank) => h("a", { href: linkWithin(job, { rank }) }, `rank ${rank}`);

function kindBadge(finding) {
  const tone = finding.confidence === "low" ? "quiet" : ["stall", "crash"].includes(finding.kind) ? "bad" : "warn";
  return badge(tone, format.capital(format.words(finding.kind)));
}

function culprits(job, finding) {
  const all = finding.culprits;
  const one = (culprit) =>
    h("div", {}, rankLink(job, culprit.rank), " ", h("bdi", {}, format.place(culprit)));
  return all.length > 0 && [all.slice(0, MAX_CULPRITS).map(one), omitted(all.length - MAX_CULPRITS)];
}

function findingBlock(report, finding) {
  return h(
    "article",
    { class: "finding", "data-key": finding.id },
    h("p", {}, kindBadge(finding), " ", report.verdict !== finding.summary && finding.summary),
    facts(
      [
        ["Where", culprits(report.job, finding)],
        ["Stage", finding.stage],
        ["Group", finding.group],
        ["Cause", finding.cause],
        ["Cost", finding.lost_ratio !== undefined && `${format.percent(finding.lost_ratio)} of step time`],
        ["Since", finding.since && format.moment(finding.since)],
        ["Confidence", finding.confidence],
      ],
      "facts large",
    ),
    finding.action && h("p", { class: "action" }, h("strong", {}, "What to do: "), finding.action),
    folded("Evidence", evidence(finding.evidence)),
  );
}

// Detectors choose their own evidence, so it is laid out by its shape, with units taken from the keys.
function evidence(value, key = "") {
  if (Array.isArray(value)) return evidenceList(value, key);
  if (value !== null && typeof value === "object") {
    const filled = Object.entries(value).filter(([, each]) => each !== null && !isEmpty(each));
    return facts(
      filled.map(([name, each]) => [label(name), evidence(each, name)]),
      "evidence",
    );
  }
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value === "number" && key.includes("seconds")) return format.seconds(value);
  return key === "excess" ? format.percent(value) : format.text(value);
}

const isEmpty = (value) => typeof value === "object" && !Object.keys(value).length;
const label = (key) => format.capital(format.words(key.replace(/_?seconds/, " time").trim()));

function evidenceList(items, key) {
  if (items.length && items.every((item) => item?.constructor === Object)) {
    const keys = [...new Set(items.flatMap(Object.keys))];
    return table(
      keys.map((name) => [label(name), (item) => evidence(item[name], name)]),
      items,
    );
  }
  const hasOwnLine = (item) => typeof item === "object" || String(item).includes(" ");
  if (items.some(hasOwnLine)) return items.map((item) => h("div", { class: "code" }, evidence(item, key)));
  return items.map((item) => evidence(item, key)).join(", ");
}

function findingTable(job, findings, ...more) {
  const columns = [
    ["Kind", kindBadge],
    ["Finding", (finding) => finding.summary],
    ["Where", (finding) => finding.culprits.length === 1 && rankLink(job, finding.culprits[0].rank)],
    ["Since", (finding) => format.moment(finding.since), "number"],
  ];
  return table([...columns, ...more], findings);
}

export function openFindings(report) {
  const findings = report.findings.filter((finding) => !isAboutCode(finding));
  const rest = findings.slice(MAX_OPEN);
  return card(
    "findings",
    "Findings",
    findings.slice(0, MAX_OPEN).map((finding) => findingBlock(report, finding)),
    rest.length > 0 && folded(format.plural(rest.length, "more finding"), findingTable(report.job, rest)),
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

export function clearedFindings(report) {
  const until = ["Until", (finding) => format.moment(finding.evidence.cleared), "number"];
  return card("cleared", "Earlier, and now over", findingTable(report.job, report.cleared_findings, until));
}
