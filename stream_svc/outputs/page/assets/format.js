// Values in words. An unknown value is a dash, never 0.

const known = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const threeDigits = (value) =>
  Number(value.toPrecision(3)).toLocaleString("en-US", { maximumFractionDigits: 6 });

export const text = known(String);
export const words = known((name) => name.replaceAll("_", " "));
export const count = known((value) => value.toLocaleString("en-US"));
export const percent = known((ratio) => `${(ratio * 100).toFixed(ratio > 0 && ratio < 0.1 ? 1 : 0)}%`);
export const speed = known(
  (gbPerSecond) => `${gbPerSecond < 0.01 ? "< 0.01" : threeDigits(gbPerSecond)} GB/s`,
);
export const cardHours = known((cardSeconds) => {
  const hours = cardSeconds / 3600;
  if (!hours) return "–";
  return hours < 0.01 ? "< 0.01" : threeDigits(Number(hours.toFixed(2)));
});
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const capital = (sentence) => sentence.charAt(0).toUpperCase() + sentence.slice(1);

export const excess = known((ratio) => {
  const points = Math.round((ratio - 1) * 100);
  return `${points > 0 ? "+" : points < 0 ? "−" : ""}${Math.abs(points)}%`;
});

export const seconds = known((value) => {
  const size = Math.abs(value);
  if (size === 0) return "0";
  if (size < 1e-3) return `${threeDigits(value * 1e6)} µs`;
  if (size < 1) return `${threeDigits(value * 1e3)} ms`;
  if (size < 600) return `${threeDigits(value)} s`;
  return size < 7200 ? `${Math.round(value / 60)} min` : `${threeDigits(value / 3600)} h`;
});

export const bytes = known((value) => {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 5);
  return `${threeDigits(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
});

const dateOf = (value) => new Date(typeof value === "number" ? value * 1000 : value);

// Of RFC 3339 text or Unix seconds, in the reader's time zone; with its date unless that is `sameDayAs`'s.
export function moment(value, sameDayAs = Date.now() / 1000) {
  const date = dateOf(value ?? NaN);
  if (Number.isNaN(date.getTime())) return text(value);
  const time = date.toLocaleTimeString("en-GB", { timeZoneName: "short" });
  const day = date.toLocaleDateString("sv");
  return day === dateOf(sameDayAs).toLocaleDateString("sv") ? time : `${day} ${time}`;
}

// Of two RFC 3339 times.
export const lasted = (since, until) => seconds(Math.max(unix(until) - unix(since), 1));
export const unix = (time) => Date.parse(time) / 1000;

// Findings and tables name groups alike: by name, then by role. Either may be unknown.
export function groups(role, names, count = names.length) {
  const more = count > 1 ? ` and ${count - 1} more` : "";
  const known = role && role !== "unknown" ? ` (${role})` : "";
  return names.length ? `${names[0]}${known}${more}` : text(role);
}

export function place({ node, device }) {
  return [node, device === null || device === undefined ? null : `device ${device}`]
    .filter(Boolean)
    .join(", ");
}
