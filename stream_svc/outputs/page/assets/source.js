// Where reports come from: the API beside the page, or the data inside a saved page.

const TIMEOUT_MS = 10_000;

async function get(path) {
  const response = await fetch(`api/v1/jobs${path}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.status === 404 && path) return null;
  if (!response.ok) throw new Error(`HTTP status ${response.status}`);
  return response.json();
}

const server = {
  live: true,
  jobs: async () => (await get("")).jobs,
  report: (job) => get(`/${encodeURIComponent(job)}`),
  history: (job, rank) => get(`/${encodeURIComponent(job)}/ranks/${rank}`),
};

function saved({ report, histories }) {
  return {
    live: false,
    jobs: async () => [report],
    report: async (job) => (job === report.job ? report : null),
    history: async (_job, rank) => histories.find((each) => each.rank === rank) ?? null,
  };
}

const data = document.getElementById("saved").textContent;
export const source = data ? saved(JSON.parse(data)) : server;
