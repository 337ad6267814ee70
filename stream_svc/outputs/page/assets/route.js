// What the reader has chosen lives in the URL's fragment, so that a view can be linked to.

export function chosen() {
  const { job, rank, fold, show } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { job, rank: /^\d{1,9}$/.test(rank) ? Number(rank) : undefined, fold, show };
}

export function link(choices) {
  return `#${new URLSearchParams(Object.entries(choices).filter(([, value]) => value !== undefined))}`;
}

export const linkWithin = (job, change) => link({ ...chosen(), job, ...change });

export function choose(job, change) {
  location.hash = linkWithin(job, change);
}
