import { escapeControlsInLines } from "../schemas/text.ts";

export { escapeControls, escapeControlsInLines } from "../schemas/text.ts";

export function print(line = ""): void {
  process.stdout.write(`${line}\n`);
}

/** For remarks that a script reading standard output should not see. */
export function printToStderr(line: string): void {
  process.stderr.write(`${escapeControlsInLines(line)}\n`);
}

/** Such as "1 file" or "2 files". */
export function counted(count: number | undefined, noun: string): string {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

export function printJson(value: unknown): void {
  print(escapeControlsInLines(JSON.stringify(value, null, 2)));
}
