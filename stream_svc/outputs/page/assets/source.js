// Where reports come from: the API beside the page, or the data inside a saved page.

const TIMEOUT_MS = 10_000;

// An answer with the status `told` is about the request, and no failure of the server.
async function get(path, told) {
  const response = await fetch(`api/v1/${path}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok && response.status !== told) throw new Error(`HTTP status ${response.status}`);
  return response.status === 404 ? null : response.json();
}

const ofJob = (job, path = "") => get(`jobs/${encodeURIComponent(job)}${path}`, 404);

const server = {
  live: true,
  jobs: async () => (await get("jobs")).jobs,
  report: ofJob,
  timeline: (job) => ofJob(job, "/steps"),
  rankSteps: (job, rank) => ofJob(job, `/ranks/${rank}`),
  incidents: (filters) => get(`incidents?${new URLSearchParams(filters)}`, 400),
  cards: () => get("cards"),
};

function saved({ report, timeline, histories }) {
  return {
    live: false,
    jobs: async () => [report],
    report: async () => report,
    timeline: async () => timeline,
    rankSteps: async (_job, rank) => histories.find((each) => each.rank === rank) ?? null,
  };
}

const data = document.getElementById("saved").textContent;
export const source = data ? saved(JSON.parse(data)) : server;
