// The report's tables: collectives, supporting evidence, advice, blind spots and the health of the input.

import { badge, card, facts, folded, h, note, table } from "dom";
import * as format from "format";
import { partLink, rankLink } from "route";

const RESULT_TONES = { match: "good", mismatch: "warn" };
const WAITED_FOR_LISTED = 8;

const plain = (title, key) => [title, (row) => format.text(row[key]), "whole"];
const prose = (title, key) => [title, (row) => row[key]];
const number = (title, key, shown = format.count) => [title, (row) => shown(row[key]), "number"];
const titled = (title, content) => content && [h("h3", {}, title), content];

// HCCL may have done as it was configured, and that be the fault.
function result(job, row) {
  if (!row.finding) return badge(RESULT_TONES[row.result] ?? "quiet", format.words(row.result));
  const text = row.result === "match" ? "as configured" : format.words(row.result);
  return [badge("warn", text), " ", partLink(job, "findings", "see the finding")];
}

export function collectives({ job, algorithms, bandwidth, links }) {
  const audit = [
    plain("Op", "op"),
    ["Groups", (row) => format.groups(row.group_role, row.group_names, row.groups)],
    plain("Expected", "expected_algorithm"),
    plain("Predicted", "predicted_algorithm"),
    plain("Reported", "reported_algorithm"),
    ["Result", (row) => result(job, row)],
    ["Why", (row) => h("div", { class: "note reason" }, row.reason)],
  ];
  const speeds = [
    plain("Op", "op"),
    plain("Role of groups", "group_role"),
    plain("Algorithm", "reported_algorithm"),
    plain("Size class", "size_class"),
    number("Calls", "calls"),
    number("Data", "bytes", format.bytes),
    number("Transfer time", "transfer_seconds", format.seconds),
    number("Bus bandwidth", "bus_gb_per_second", format.speed),
    number("Best seen", "best_bus_gb_per_second", format.speed),
  ];
  const linkColumns = [
    plain("Link", "link"),
    number("Data", "bytes", format.bytes),
    number("Speed of one link", "gb_per_second", format.speed),
  ];
  const isAmiss = (row) => row.result === "mismatch" || Boolean(row.finding);
  const amissFirst = (a, b) => isAmiss(b) - isAmiss(a);
  const longestFirst = (a, b) => b.transfer_seconds - a.transfer_seconds;
  const audited = table(audit, [...algorithms].sort(amissFirst));
  const isUnknown = algorithms.every((row) => row.result === "unknown" && !row.finding);
  return card(
    "collectives",
    "Collectives",
    !isUnknown && titled("Algorithms, expected against reported", audited),
    titled("Bandwidth, without waiting", table(speeds, [...bandwidth].sort(longestFirst))),
    titled("Links", table(linkColumns, links)),
    isUnknown && audited && folded("The algorithms could not be checked", audited),
  );
}

export function otherEvidence({ job, waited_for: waited, vendor_view: vendor }) {
  const rank = ["Rank", (row) => rankLink(job, row.rank), "whole"];
  const waits = table(
    [rank, number("Waited for", "seconds", format.seconds)],
    waited.slice(0, WAITED_FOR_LISTED),
    (row) => row.rank,
  );
  const suspects = Object.values(vendor?.levels ?? {}).flatMap((level) => level.drill_down?.top ?? []);
  const lateness = (row) =>
    Object.entries(row.synchronize_us).map(([axis, us]) =>
      h("div", {}, `${axis}: ${format.seconds(us / 1e6)}`),
    );
  const drillDown = table([plain("Element", "name"), ["Its group waited", lateness, "number"]], suspects);
  const caution = note("Not a verdict: a rank is also late when it had to wait for another.");
  return card(
    "evidence",
    "Supporting evidence",
    waits && folded("Ranks that others waited for", caution, waits),
    drillDown && folded("What MindStudio Insight's drill-down would list", caution, drillDown),
  );
}

export function blindSpots({ blind_spots: spots }) {
  const item = ({ what, remedy }) => h("li", {}, what, remedy && h("div", { class: "note" }, remedy));
  return card("blind-spots", "What this input cannot show", spots.length > 0 && h("ul", {}, spots.map(item)));
}

export function advice(report) {
  const hints = report.notices.filter((notice) => notice.level === "advice").map((notice) => notice.message);
  const lines = [...new Set([...report.advice, ...hints])];
  return card(
    "advice",
    "Advice",
    lines.length > 0 &&
      h(
        "ul",
        {},
        lines.map((line) => h("li", {}, line)),
      ),
  );
}

export function ingest({ counts, nodes, notices, inputs }, live) {
  const nodeColumns = [
    plain("Sender", "node"),
    ["State", (row) => (row.up ? badge("good", "up") : badge("bad", "silent"))],
    number("Last data", "last_data_timestamp", format.moment),
    number("All records", "records"),
    number("Rejected", "rejected"),
    number("Unmatched", "unmatched"),
    number("Lost messages", "lost_messages"),
  ];
  const label = (name) => (name === "records" ? "Device records" : format.capital(format.words(name)));
  const trouble = (node) => node.rejected + node.lost_messages;
  const senders = [...nodes].sort((a, b) => a.up - b.up || trouble(b) - trouble(a));
  const warnings = notices.filter((notice) => notice.level === "warning");
  const inputColumns = [
    prose("Path", "path"),
    plain("Kind", "kind"),
    plain("State", "state"),
    prose("", "detail"),
  ];
  const skippedFirst = [...inputs].sort((a, b) => (a.state === "read") - (b.state === "read"));
  return card(
    "ingest",
    "Ingest health",
    facts(Object.entries(counts).map(([name, value]) => [label(name), format.count(value)])),
    live && table(nodeColumns, senders),
    titled("Problems with the input", table([prose("Path", "path"), prose("Problem", "message")], warnings)),
    inputs.length > 0 && folded(format.plural(inputs.length, "input"), table(inputColumns, skippedFirst)),
  );
}
