import stringWidth from "fast-string-width";
import ms from "ms";
import type { Device, HistoryEntry } from "../../schemas/entities/fleet.ts";
import type { Labels } from "../../schemas/fields.ts";
import { formatTerm } from "../../schemas/selector.ts";
import { escapeControls, print, printJson, printToStderr } from "../terminal.ts";
import type { RemoteFlags } from "./flags.ts";

export type Columns<Row> = Record<string, (row: Row) => string | null | undefined>;

export const historyColumns = {
  TIME: ({ at }) => at,
  EVENT: ({ event }) => event,
  STATE: ({ from, to }) => (from && from !== to ? `${from} -> ${to}` : to),
  BY: ({ by }) => by,
  CAUSE: ({ cause }) => cause,
} satisfies Columns<HistoryEntry>;

const PLAIN = /^[ -~]*$/;

/** Aligns cells in columns, two spaces apart. `align` has "l" or "r" for each column. */
export function alignColumns(rows: string[][], align: string[] = []): string {
  const widths: number[] = [];
  // Nearly every cell is plain, and so is as wide as it is long.
  const widthOf = (cell: string): number => (PLAIN.test(cell) ? cell.length : stringWidth(cell));
  function measured(cell: string, column: number): string {
    const text = PLAIN.test(cell) ? cell : escapeControls(cell);
    widths[column] = Math.max(widths[column] ?? 0, widthOf(text));
    return text;
  }
  function padded(cell: string, column: number): string {
    const padding = " ".repeat((widths[column] as number) - widthOf(cell));
    return align[column] === "r" ? padding + cell : cell + padding;
  }
  const cells = rows.map((row) => row.map(measured));
  return cells.map((row) => row.map(padded).join("  ").trimEnd()).join("\n");
}

export function printTable<Row>(rows: Row[], columns: Columns<Row>, write: (text: string) => void = print): void {
  const cells = Object.values(columns);
  write(alignColumns([Object.keys(columns), ...rows.map((row) => cells.map((cell) => cell(row) || "-"))]));
}

/** A JSON array for scripts, a table for people. `none` is printed when there is nothing to show. */
export function printList<Row>({ json }: RemoteFlags, rows: Row[], columns: Columns<Row>, none: string): void {
  if (json) printJson(rows);
  else if (rows.length === 0) printToStderr(none);
  else printTable(rows, columns);
}

/** An entity's fields, a line each, and then its history. Fields with no value are left out. */
export function printDetails(facts: Record<string, string | null | undefined>, history: HistoryEntry[]): void {
  print(alignColumns(Object.entries(facts).flatMap(([name, value]) => (value ? [[name, value]] : []))));
  print();
  printTable(history, historyColumns);
  if (history[0] && history[0].from !== null) print("These are its latest changes. `muster inspect` has more.");
}

export function describeDevicePresence({ online, fault }: Device): string {
  if (fault) return "fault";
  return online ? "online" : "offline";
}

export function formatLabels(labels: Labels): string {
  return Object.entries(labels)
    .map(([key, value]) => formatTerm(key, value))
    .sort()
    .join(",");
}

/** Such as "3m ago" or "in 2h". */
export function relativeTime(time: string): string {
  const seconds = Math.round((Date.parse(time) - Date.now()) / 1000);
  if (seconds === 0) return "now";
  return seconds < 0 ? `${ms(-seconds * 1000)} ago` : `in ${ms(seconds * 1000)}`;
}

/** Sorts `rack-2` before `rack-10`. */
export function byName<Row extends { name: string }>(rows: Row[]): Row[] {
  const { compare } = new Intl.Collator("en", { numeric: true });
  return rows.sort((one, other) => compare(one.name, other.name));
}
