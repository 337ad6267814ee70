// What the reader sees lives in the URL's fragment, so that Back and a copied address show the same again.

import { h } from "dom";

// The view and the job come first in every link that is made of these.
export function chosen() {
  const choices = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return {
    view: undefined,
    job: undefined,
    ...choices,
    rank: /^\d{1,9}$/.test(choices.rank) ? Number(choices.rank) : undefined,
  };
}

export function link(choices) {
  const made = Object.entries(choices).filter(([, value]) => (value ?? "") !== "");
  return `#${new URLSearchParams(made)}`;
}

export const linkWithin = (job, change) => link({ ...chosen(), job, ...change });

export function choose(change) {
  location.hash = link({ ...chosen(), ...change });
}

// Writes what the page chose for the reader into the address, and remembers that it was the page.
export function pin(shown) {
  const choices = chosen();
  const byPage = Object.keys(shown).filter((name) => choices[name] === undefined || isPinned(name));
  const address = link({ ...choices, ...shown });
  if (byPage.length && address !== link(choices)) history.replaceState(byPage, "", address);
}

export const isPinned = (name) => history.state?.includes(name) ?? false;

// `data-reveal` names the part that a click brings into view.
export const partLink = (job, part, text) => h("a", { href: linkWithin(job, {}), "data-reveal": part }, text);

export const rankLink = (job, rank, text = `rank ${rank}`) =>
  h("a", { href: linkWithin(job, { rank }), "data-reveal": "rank" }, text);

export const incidentsLink = (filters, text) =>
  h("a", { href: link({ view: "incidents", ...filters }) }, text);
