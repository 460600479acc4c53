import { readTextFile } from "../system/text-file.ts";

const LINE_FILE_BYTES = 32 * 1024 * 1024;

export interface NumberedLine {
  number: number;
  text: string;
}

/**
 * The lines of a hand-written list, trimmed, without blank lines and `#` comments. Within a line a comment's `#`
 * stands between spaces, so that `rack #3` is never cut down to `rack`, which may be another host.
 */
export async function readLines(path: string, what: string): Promise<NumberedLine[]> {
  const content = await readTextFile(path, what, LINE_FILE_BYTES);
  return content
    .split(/\r\n|\r|\n/)
    .map((line, index) => ({
      number: index + 1,
      text: line
        .trim()
        .replace(/^#.*|\s#(\s.*)?$/s, "")
        .trim(),
    }))
    .filter(({ text }) => text !== "");
}
