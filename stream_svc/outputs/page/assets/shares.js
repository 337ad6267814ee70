// Where the job's time goes: within a recent step, and over its whole run.

import { card, h, note } from "dom";
import * as format from "format";

// A part of the time budget: its name, and the class that colours it.
const PARTS = {
  compute: ["Compute", "work"],
  own: ["Own work", "work"],
  host: ["Host", "host"],
  communication: ["Transfer", "transfer"],
  waiting: ["Waiting for others", "lost"],
};
const LOSSES = {
  startup: ["Start-up", "idle"],
  checkpoint: ["Checkpoints", "host"],
  restart: ["Restarts", "transfer"],
  stall: ["Stalls", "stopped"],
  crash: ["Crashes", "stopped"],
};

// A part is {name, colour, share, more}. The list says all that the bar does.
function bar(id, title, parts) {
  let x = 0;
  const piece = ({ colour, share }) =>
    h("rect", { class: colour, x: (x += share) - share, width: share, height: 1 });
  const item = ({ name, colour, share, more }) =>
    h(
      "li",
      {},
      h("i", { class: colour }),
      name,
      more && h("small", {}, more),
      h("b", {}, format.percent(share)),
    );
  return h(
    "div",
    { id, "data-key": id, class: "shares" },
    h("h3", {}, title),
    h("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": "true" }, parts.map(piece)),
    h("ul", {}, parts.map(item)),
  );
}

function budgetBar(budget) {
  const known = Object.entries(PARTS).filter(([key]) => key in budget);
  const parts = known.map(([key, [name, colour]]) => ({ name, colour, share: budget[key] }));
  return bar("budget", "A recent step", parts);
}

function goodputBar({ ratio, seconds, lost_seconds: lost }) {
  const loss = ([kind, time]) => {
    const [name, colour] = LOSSES[kind] ?? [format.capital(format.words(kind)), "lost"];
    return { name, colour, share: time / seconds, more: format.seconds(time) };
  };
  const losses = Object.entries(lost).sort((a, b) => b[1] - a[1]);
  const trained = { name: "Goodput", colour: "work", share: ratio };
  return bar("goodput", `The whole job, ${format.seconds(seconds)}`, [trained, ...losses.map(loss)]);
}

export function sharesCard({ time_budget: budget, goodput, blind_spots: spots }) {
  const bars = [budget && budgetBar(budget), goodput && goodputBar(goodput)].filter(Boolean);
  return card(
    "shares",
    "Where the time goes",
    bars.length > 0 && h("div", { class: "charts" }, bars),
    goodput && spots.length > 0 && note("A fault that this input cannot show counts as goodput."),
  );
}
