// What the service remembers across jobs: the incidents, and each card's record.

import { badge, card, h, note, render, separated, table } from "dom";
import { episode } from "findings";
import * as format from "format";
import { choose, chosen, incidentsLink, link } from "route";
import { source } from "source";

const PAGE = 50;
// Each update builds the list anew. Filters reach the rest.
const MAX_INCIDENTS = 500;
const FILTERS = ["job", "node", "device", "kind", "since"];
const KINDS = [
  ...["slow_rank", "slow_stage", "uneven_load", "slow_link", "job_slowdown", "stall", "crash"],
  ...["algorithm", "kernel_error", "assemble_overlap"],
];
const AGES = { "1d": "in the last day", "7d": "in the last 7 days", "30d": "in the last 30 days" };

function keeping({ storage, retention_days: days }) {
  if (storage !== "memory") return note(`The history is kept on disk for ${format.plural(days, "day")}.`);
  const text = "The history ends when this service stops. Give it --state-dir to keep it.";
  return h("p", { class: "action", id: "storage" }, badge("warn", "In memory only"), " ", text);
}

function field(name, attributes, ...options) {
  const onchange = ({ target }) => choose({ [name]: target.value.trim(), limit: undefined });
  const control = { ...attributes, value: chosen()[name] ?? "", onchange };
  const title = format.capital(name);
  return h(
    "label",
    {},
    title,
    h(options.length ? "select" : "input", { "aria-label": title, ...control }, options),
  );
}

// A link may bring a value that is not offered.
function menu(name, offered) {
  const value = chosen()[name] ?? "";
  const options = Object.entries({ "": "any", [value]: value || "any", ...offered });
  return field(name, {}, ...options.map(([key, text]) => h("option", { value: key, "data-key": key }, text)));
}

async function loadIncidents(choices, jobs) {
  const filters = Object.fromEntries(FILTERS.map((name) => [name, choices[name] ?? ""]));
  const limit = Math.min(Math.max(parseInt(choices.limit) || PAGE, 1), MAX_INCIDENTS);
  const answer = await source.incidents({ ...filters, limit });
  return { answer, limit, isFiltered: Object.values(filters).some(Boolean), jobs };
}

function incident(each, running) {
  const name = h("bdi", {}, each.job);
  const href = link(running.has(each.job) ? { job: each.job } : { view: "incidents", job: each.job });
  const lost = each.lost_card_seconds > 0 && `${format.cardHours(each.lost_card_seconds)} card-hours lost`;
  return episode(
    each,
    undefined,
    !each.until && h("strong", {}, "still open"),
    h("a", { href }, name),
    lost && h("span", { class: "note" }, lost),
  );
}

function incidentList({ answer, limit, isFiltered, jobs }) {
  if (answer.error) return h("p", { role: "alert" }, format.capital(answer.error));
  const { incidents, total } = answer;
  const running = new Set(jobs.map((each) => each.job));
  const counted = total ? `${format.plural(total, "incident")}, newest first.` : "No incidents.";
  const more = h("button", { type: "button", onclick: () => choose({ limit: limit + PAGE }) }, "Show more");
  return [
    h("p", { id: "total" }, counted, " ", isFiltered && incidentsLink({}, "Clear the filters")),
    h(
      "div",
      { "data-key": "list" },
      incidents.map((each) => incident(each, running)),
    ),
    total > incidents.length && (limit < MAX_INCIDENTS ? more : note("Filter to find the older ones.")),
  ];
}

function drawIncidents(parent, data) {
  const filters = h(
    "div",
    { class: "filters" },
    field("job", { type: "search" }),
    field("node", { type: "search" }),
    field("device", { type: "number", min: 0 }),
    menu("kind", Object.fromEntries(KINDS.map((kind) => [kind, format.words(kind)]))),
    menu("since", AGES),
  );
  const kept = data.answer.storage && keeping(data.answer);
  render(parent, card("incidents", "Incidents", kept, filters, incidentList(data)));
}

function signs({ open, jobs }) {
  return [open > 0 && badge("warn", "open now"), " ", jobs > 1 && badge("bad", "in several jobs")];
}

const CARD_COLUMNS = [
  ["Node", (each) => h("strong", {}, h("bdi", {}, each.node))],
  ["Device", (each) => each.device ?? "the node itself", "whole"],
  ["Card-hours lost", (each) => format.cardHours(each.lost_card_seconds), "number"],
  [
    "Incidents",
    ({ node, device, incidents }) => incidentsLink({ node, device }, format.plural(incidents, "incident")),
    "number",
  ],
  ["Jobs", (each) => format.count(each.jobs), "number"],
  [
    "Causes",
    (each) => separated(Object.entries(each.causes).map(([cause, n]) => `${cause} × ${n}`)),
    "whole",
  ],
  ["Last seen", (each) => format.moment(each.last_seen), "whole"],
  ["Recent jobs", (each) => separated(each.recent_jobs.map((job) => h("bdi", {}, job)))],
  ["", signs],
];

function drawCards(parent, { answer }) {
  const wanted = (chosen().node ?? "").toLowerCase();
  const cards = answer.cards.filter((each) => each.node.toLowerCase().includes(wanted));
  const none = wanted ? "No node of that name has been a culprit." : "No card or node has been a culprit.";
  const meaning =
    "The same card at fault in two jobs is the best evidence there is. All of a job's cards wait for a " +
    "slow one, so all their time counts. A fault of the host stands against its node, and load against nobody.";
  const body = [
    keeping(answer),
    h("div", { class: "filters" }, field("node", { type: "search" })),
    table(CARD_COLUMNS, cards, (each) => `${each.device} ${each.node}`) ?? h("p", {}, none),
    note(meaning),
  ];
  render(parent, card("cards", "Cards and nodes, costliest first", body));
}

export const incidentsView = { title: "Incidents", load: loadIncidents, draw: drawIncidents };
export const cardsView = {
  title: "Cards",
  load: async () => ({ answer: await source.cards() }),
  draw: drawCards,
};
