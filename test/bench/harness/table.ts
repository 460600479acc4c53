import { alignColumns } from "../../../cli/remote/tables.ts";
import type { Comparison, Row } from "./bench.ts";
import { type Figure, totalCpu } from "./meter.ts";

const HEADINGS = ["Work", "Muster", "CPU µs/op", "Load µs/op", "Beside", "Its figure", "Its CPU µs/op", "Ratio"];
const VERDICT_HEADINGS = ["Target", "Met"];

const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;

export const whole = new Intl.NumberFormat("en").format;

function describeValue({ value, unit }: Figure): string {
  return `${rounded(value)}${unit.startsWith("/") ? "" : " "}${unit}`;
}

function describeCpu(figure: Figure): string {
  const parts = Object.entries(figure.cpu ?? {}).map(([name, micros]) => `${name} ${rounded(micros)}`);
  if (parts.length === 0) return "";
  return `${rounded(totalCpu(figure))}${parts.length > 1 ? ` (${parts.join(" + ")})` : ""}`;
}

function comparisonCells(figure: Figure, { with: peerResult, atLeast, atMost, byCpu }: Comparison): string[] {
  const quantity = (of: Figure): number => (byCpu ? totalCpu(of) : of.value);
  const judged = quantity(figure) / (peerResult ? quantity(peerResult.figure) : 1);
  const describe = (value: number): string =>
    peerResult ? `${rounded(value)}×${byCpu ? " CPU" : ""}` : describeValue({ ...figure, value });
  // A phase shorter than one tick of the CPU clock has no ratio.
  const known = Number.isFinite(judged);
  const beside = peerResult
    ? [
        peerResult.name,
        describeValue(peerResult.figure),
        describeCpu(peerResult.figure),
        known ? describe(judged) : "?",
      ]
    : ["", "", "", ""];
  if (atLeast === undefined && atMost === undefined) return [...beside, "", ""];
  const [target, met] =
    atMost === undefined ? [`≥ ${describe(atLeast)}`, judged >= atLeast] : [`≤ ${describe(atMost)}`, judged <= atMost];
  return [...beside, target, known ? (met ? "yes" : "NO") : "?"];
}

/** One line for each comparison. */
function linesOf({ work, figure, comparisons }: Row): string[][] {
  const load = figure.loadCpu === undefined ? "" : rounded(figure.loadCpu);
  const own = [work, describeValue(figure), describeCpu(figure), load];
  return (comparisons.length > 0 ? comparisons : [{}]).map((comparison, index) => [
    ...own.map((cell) => (index === 0 ? cell : "")),
    ...comparisonCells(figure, comparison),
  ]);
}

/** A row on its own, to show while the run goes on. */
export function formatRow(row: Row): string {
  return linesOf(row)
    .map((cells) => `  ${cells.filter(Boolean).join(" | ")}`)
    .join("\n  ");
}

export function formatTable(rows: Row[], markdown: boolean): string {
  const headings = [...HEADINGS, ...VERDICT_HEADINGS];
  const lines = rows.flatMap(linesOf);
  if (!markdown) return alignColumns([headings, ...lines]);
  return [headings, headings.map(() => "---"), ...lines].map((cells) => `| ${cells.join(" | ")} |`).join("\n");
}
