import { readFileSync, writeFileSync } from "node:fs";
import type { Profiler } from "node:inspector";
import { join } from "node:path";
import { alignColumns } from "../../../cli/remote/tables.ts";

const TOP_FUNCTIONS = 30;

export interface Phase {
  name: string;
  from: number;
  to: number;
}

/** The clock of V8's samples, which all processes share. */
export const monotonicMicros = (): number => Number(process.hrtime.bigint() / 1000n);

const readProfile = (path: string): Profiler.Profile => JSON.parse(readFileSync(path, "utf8"));

/** Saves each phase of a whole process's profile as a profile of its own. */
export function cutProfile(path: string, phases: Phase[], folder: string): void {
  const whole = readProfile(path);
  const nodes = whole.nodes.map(({ id, callFrame, children }) => ({ id, callFrame, children }));
  for (const { name, from, to } of phases) {
    const part = { nodes, startTime: from, endTime: to, samples: [], timeDeltas: [] };
    let time = whole.startTime;
    for (const [index, delta] of whole.timeDeltas.entries()) {
      time += delta;
      if (time < from || time > to) continue;
      part.timeDeltas.push(part.samples.length === 0 ? time - from : delta);
      part.samples.push(whole.samples[index]);
    }
    writeFileSync(join(folder, `${name}.cpuprofile`), JSON.stringify(part));
  }
}

/** The functions with the most time of their own. */
export function topFunctions(path: string): string {
  const { nodes, samples, timeDeltas } = readProfile(path);
  const labels = new Map(
    nodes.map(({ id, callFrame: { functionName, url, lineNumber } }) => {
      const place = url && `${url.replace(/^.*\/node_modules\/|^.*?\/dist\//, "")}:${lineNumber + 1}`;
      return [id, `${functionName || "(anonymous)"} ${place}`];
    }),
  );
  const selfMicros = new Map<string, number>();
  for (const [index, id] of samples.entries()) {
    selfMicros.set(labels.get(id), (selfMicros.get(labels.get(id)) ?? 0) + timeDeltas[index]);
  }
  const total = timeDeltas.reduce((sum, delta) => sum + delta, 0);
  const rows = [...selfMicros]
    .sort(([, one], [, other]) => other - one)
    .slice(0, TOP_FUNCTIONS)
    .map(([label, micros]) => [`${((100 * micros) / total).toFixed(1)}%`, `${(micros / 1000).toFixed(0)} ms`, label]);
  return `${path}: ${(total / 1000).toFixed(0)} ms\n${alignColumns(rows, ["r", "r", "l"])}`;
}
