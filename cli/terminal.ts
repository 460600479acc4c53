import { inertLines } from "../schemas/text.ts";

export { inert, inertLines } from "../schemas/text.ts";

export function print(line = ""): void {
  process.stdout.write(`${line}\n`);
}

/** For remarks that a script reading standard output should not see. */
export function remark(line: string): void {
  process.stderr.write(`${inertLines(line)}\n`);
}

/** Such as "1 file" or "2 files". */
export function counted(count: number | undefined, noun: string): string {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

export function printJson(value: unknown): void {
  print(inertLines(JSON.stringify(value, null, 2)));
}
