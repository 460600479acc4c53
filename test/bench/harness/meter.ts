import { readFileSync } from "node:fs";

/** /proc counts in USER_HZ, which is 100 on every platform that Node runs on. */
const MICROS_PER_TICK = 10_000;

export interface Figure {
  value: number;
  unit: string;
  /** Microseconds per operation, for each process that serves. */
  cpu?: Record<string, number>;
  /** The same for the load generator. */
  loadCpu?: number;
}

/** `count` operations. The rate is in `unit`, which is "/s" by default. */
export interface Amount {
  count: number;
  unit?: string;
}

/** User and system time, of all threads, ended ones included. */
function cpuMicros(pid: number): number {
  const fields = readFileSync(`/proc/${pid}/stat`, "utf8").split(") ").at(-1).split(" ");
  return (Number(fields[11]) + Number(fields[12])) * MICROS_PER_TICK;
}

export function residentKib(pid: number): number {
  return Number(/VmRSS:\s*(\d+)/.exec(readFileSync(`/proc/${pid}/status`, "utf8"))[1]);
}

export async function timed(work: () => Promise<unknown>): Promise<number> {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

/** The rate of `work`, and what it costs the named processes. */
export async function measure(
  pids: Record<string, number>,
  { count, unit = "/s" }: Amount,
  work: () => Promise<unknown>,
): Promise<Figure> {
  const watched = Object.entries(pids).map(([name, pid]) => ({ name, pid, before: cpuMicros(pid) }));
  const loadBefore = cpuMicros(process.pid);
  const ms = await timed(work);
  return {
    value: (1000 * count) / ms,
    unit,
    cpu: Object.fromEntries(watched.map(({ name, pid, before }) => [name, (cpuMicros(pid) - before) / count])),
    loadCpu: (cpuMicros(process.pid) - loadBefore) / count,
  };
}

export function totalCpu({ cpu }: Figure): number {
  return Object.values(cpu).reduce((sum, part) => sum + part, 0);
}

/** Two steps that each operation goes through in turn, as one. */
export function inSeries(first: Figure, second: Figure): Figure {
  return {
    value: 1 / (1 / first.value + 1 / second.value),
    unit: first.unit,
    cpu: Object.fromEntries(Object.entries(first.cpu).map(([name, part]) => [name, part + second.cpu[name]])),
    loadCpu: first.loadCpu + second.loadCpu,
  };
}

/** By nearest rank. */
export function percentile(values: number[], percent: number): number {
  if (values.length === 0) throw new Error("There are no samples.");
  return values.toSorted((a, b) => a - b)[Math.ceil((percent * values.length) / 100) - 1];
}

export function medianMs(samples: number[]): Figure {
  return { value: percentile(samples, 50), unit: "ms" };
}

/** The median of the times that `sample` gives, one after another. */
export async function medianOf(count: number, sample: () => Promise<number>): Promise<Figure> {
  const samples = [];
  while (samples.length < count) samples.push(await sample());
  return medianMs(samples);
}

/** The same, after as many samples again that do not count. Code that has seldom run is still being compiled. */
export async function warmMedianOf(count: number, sample: () => Promise<number>): Promise<Figure> {
  await medianOf(count, sample);
  return medianOf(count, sample);
}
