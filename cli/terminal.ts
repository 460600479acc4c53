import { escapeControlsInLines } from "../schemas/text.ts";
import { ifSlow } from "../system/slow-waits.ts";

export { escapeControls, escapeControlsInLines } from "../schemas/text.ts";

/** The line that `showProgress` has left unfinished on the terminal, if any. */
let progressLine = "";

export function print(line = ""): void {
  process.stdout.write(`${line}\n`);
}

/** For remarks that a script reading standard output should not see. */
export function printToStderr(line: string): void {
  process.stderr.write(`${progressLine ? "\n" : ""}${escapeControlsInLines(line)}\n`);
  progressLine = "";
}

/** Redraws the terminal's last line. A terminal that has yet to take the previous version gets only the last one. */
export function showProgress(line: string, last: boolean): void {
  if (!last && (line === progressLine || process.stderr.writableLength > 0)) return;
  process.stderr.write(`\r${line}\x1b[K${last ? "\n" : ""}`);
  progressLine = last ? "" : line;
}

/** Waits for the work. If that takes long and no progress is showing, it says what the wait is for. */
export function waitingFor<T>(what: string, work: Promise<T>): Promise<T> {
  return ifSlow(work, () => progressLine || printToStderr(`muster: Waiting for ${what}.`));
}

/** Resolves once all that has been printed has reached its reader, or the reader has gone. */
export async function flushed(streams = [process.stdout, process.stderr]): Promise<void> {
  const behind = streams.filter((stream) => stream.writableLength > 0);
  await Promise.all(behind.map((stream) => new Promise((resolve) => stream.write("", resolve))));
}

/** Whatever prints without end awaits this after each piece, so that a reader that stalls cannot fill memory. */
export function roomToPrint(): Promise<void> {
  return flushed([process.stdout, process.stderr].filter((stream) => stream.writableNeedDrain));
}

/** Such as "1 file" or "2 files". */
export function counted(count: number | undefined, noun: string): string {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

export function printJson(value: unknown): void {
  print(escapeControlsInLines(JSON.stringify(value, null, 2)));
}
