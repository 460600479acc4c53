const UNITS: [Intl.RelativeTimeFormatUnit, number][] = [
  ["day", 86_400_000],
  ["hour", 3_600_000],
  ["minute", 60_000],
  ["second", 1000],
];
const JUST_NOW_MS = 5000;

const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const exact = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

export const formatNumber = (count: number): string => numbers.format(count);
export const formatTime = (time: string): string => exact.format(new Date(time));
export const capitalize = (text: string): string => text.charAt(0).toUpperCase() + text.slice(1);

export function plural(count: number, noun: string): string {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatAgo(time: string, now: number): string {
  const ms = Date.parse(time) - now;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(ms) >= size) ?? ["second", 1000];
  return Math.abs(ms) < JUST_NOW_MS ? "just now" : relative.format(Math.trunc(ms / size), unit);
}

export function formatDuration(ms: number): string {
  if (ms < 60_000) return `${formatNumber(Math.max(0, ms) / 1000)} s`;
  const minutes = Math.floor(ms / 60_000);
  return minutes < 60
    ? `${minutes} min ${Math.floor(ms / 1000) % 60} s`
    : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
