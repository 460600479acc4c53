import { readTextFile } from "../system/text-file.ts";

const LINE_FILE_BYTES = 32 * 1024 * 1024;

export interface Line {
  number: number;
  text: string;
}

/** The lines of a list that a person keeps, trimmed, without blank lines and `#` comments. */
export async function readLines(path: string, what: string): Promise<Line[]> {
  const content = await readTextFile(path, what, LINE_FILE_BYTES);
  return content
    .split(/\r\n|\r|\n/)
    .map((line, index) => ({ number: index + 1, text: line.replace(/(^|\s)#.*/, "").trim() }))
    .filter(({ text }) => text !== "");
}
