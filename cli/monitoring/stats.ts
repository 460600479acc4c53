import ms from "ms";
import type { Figures, StatsGrouping } from "../../schemas/entities/stats.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { withController } from "../remote/requests.ts";
import { alignColumns } from "../remote/tables.ts";
import { print, printJson, printToStderr } from "../terminal.ts";

interface StatsFlags extends RemoteFlags {
  by: StatsGrouping;
  since: number;
  selector?: string;
}

const HEADINGS = ["RUNS", "FAILURES", "LAB FAULTS", "UTILISATION", "MEDIAN WAIT", "P95 WAIT"];
const UNITS = { h: 3_600_000, m: 60_000, s: 1000 };

const percent = (share: number): string => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);

function describeWait(waitMs: number | null): string {
  if (waitMs === null) return "-";
  const [unit, size] = Object.entries(UNITS).find(([, size]) => waitMs >= size) ?? [];
  return size ? `${(waitMs / size).toFixed(1)}${unit}` : `${waitMs}ms`;
}

function cellsOf({ runs, failures, lab_faults, utilisation, wait_median_ms, wait_p95_ms }: Figures): string[] {
  const ofRuns = (count: number): string => (count > 0 ? `${count} (${percent(count / runs)})` : "0");
  const waits = [wait_median_ms, wait_p95_ms].map(describeWait);
  return [`${runs}`, ofRuns(failures), ofRuns(lab_faults), percent(utilisation), ...waits];
}

export async function stats(flags: StatsFlags): Promise<void> {
  const { by, since: since_ms, selector } = flags;
  const found = await withController(flags, (controller) =>
    controller.request("fleet/stats", { by, since_ms, selector }),
  );
  if (flags.json) return printJson(found);
  if (found.items.length === 0) return printToStderr(`Nothing has run in the last ${ms(since_ms, { long: true })}.`);
  const hasName = by === "device" || by === "key";
  const titled = (id: string, name: string): string[] => (hasName ? [id, name] : [id]);
  const rows = [
    [...titled(by.toUpperCase(), "NAME"), ...HEADINGS],
    ...found.items.map((item) => [...titled(item.id || "-", item.name), ...cellsOf(item)]),
    [...titled("Total", ""), ...cellsOf(found.total)],
  ];
  print(alignColumns(rows, [...titled("l", "l"), ...HEADINGS.map(() => "r")]));
  if (found.omitted > 0)
    printToStderr(`${found.omitted} more are counted only in the total. Narrow it with --selector.`);
}
