// Keeps the page up to date, and says so when it cannot.

import { h, render } from "dom";
import { cardsView, incidentsView } from "fleet";
import * as format from "format";
import { jobView } from "job";
import { jobList, needsAttention, showCurrentJob, worstFirst } from "jobs";
import { chosen, link, pin } from "route";
import { source } from "source";

const REFRESH_MS = 2000;
// A view has a `title`, `load(choices, jobs)`, which gives its data, and `draw(parent, data)`.
const VIEWS = new Map([
  [undefined, jobView],
  ["incidents", incidentsView],
  ["cards", cardsView],
]);

const byId = (id) => document.getElementById(id);
let shown = null; // {view, jobs, data, at}
let toReveal = null; // the id of a part, once the view that was asked for is drawn
let filter = "";
let turn = 0;
let timer;

async function load() {
  const choices = chosen();
  const view = (source.live && VIEWS.get(choices.view)) || jobView;
  const jobs = worstFirst(await source.jobs());
  return { view, jobs, data: await view.load(choices, jobs), at: Date.now() / 1000 };
}

function draw() {
  if (!shown) return;
  const onFilter = (text) => {
    filter = text;
    draw();
  };
  const tab = ([key, view]) =>
    h("a", { href: link({ view: key }), "aria-current": view === shown.view && "page" }, view.title);
  document.body.dataset.view = shown.view.title;
  render(byId("views"), [...VIEWS].map(tab));
  render(byId("jobs"), jobList(shown.jobs, shown.data.job, filter, onFilter));
  shown.view.draw(byId("content"), shown.data);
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
  const subject = shown && `${shown.data.job ?? shown.view.title} ·`;
  document.title = [sign, subject, "stream-svc"].filter(Boolean).join(" ");
}

// Only the latest turn may draw, so that a slow answer cannot undo a later choice.
async function refresh() {
  const [mine, address] = [++turn, location.hash];
  clearTimeout(timer);
  const outcome = await load().then(
    (loaded) => ({ loaded }),
    (failure) => ({ failure }),
  );
  if (mine !== turn || address !== location.hash) return;
  if (source.live) timer = setTimeout(refresh, REFRESH_MS);
  const former = shown?.data.job;
  shown = outcome.loaded ?? shown;
  if (outcome.loaded?.view === jobView) pin({ job: shown.data.job, rank: shown.data.rank });
  showConnection(outcome.failure);
  draw();
  if (shown?.data.job !== former) showCurrentJob(byId("jobs"));
  if (toReveal) reveal(toReveal);
}

// The keyboard goes on from there too.
function reveal(id) {
  toReveal = null;
  byId(id)?.focus({ preventScroll: true });
  if (id === "content") scrollTo(0, 0);
  else byId(id)?.scrollIntoView({ block: "nearest" });
}

// A link within the content leads to a part of it, or to another view, which is read from its top.
function followLink(event) {
  const anchor = event.target.closest("a:not(.switch a)");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  toReveal = anchor.dataset.reveal ?? "content";
  if (anchor.href !== location.href) return;
  event.preventDefault();
  reveal(toReveal);
}

byId("jobs").hidden = byId("views").hidden = byId("skip").hidden = !source.live;
byId("skip").onclick = () => reveal("content");
byId("content").addEventListener("click", followLink);
addEventListener("hashchange", refresh);
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
