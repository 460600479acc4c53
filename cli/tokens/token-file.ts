import { Problem } from "../../schemas/errors.ts";
import { describeFaults, type Labels, labels } from "../../schemas/fields.ts";
import { configuredToken } from "../../schemas/operations/controller.ts";
import { type Line, readLines } from "../line-file.ts";

const FORM = "Write one token a line, with any labels after it: TOKEN site=berlin pool=ci";
/** Spreadsheets put commas, semicolons or tabs between cells, and may quote each. */
const SEPARATORS = /[\s,;]+/;

export interface ConfiguredToken {
  token: string;
  labels: Labels;
}

function parseLine(path: string, { number, text }: Line): ConfiguredToken {
  const refuse = (reason: string): never => {
    throw new Problem(`${path}, line ${number}: ${reason}. ${FORM}`);
  };
  const [token = "", ...words] = text
    .split(SEPARATORS)
    .map((word) => word.replace(/^(["'])(.*)\1$/, "$2"))
    .filter(Boolean);
  const checked = configuredToken.safeParse(token);
  if (!checked.success) refuse(describeFaults(checked.error));
  if (words.some((word) => word.indexOf("=") < 1 || /["']/.test(word))) {
    refuse("what follows the token is not key=value, with no spaces or quotes inside");
  }
  const stamped = labels.safeParse(Object.fromEntries(words.map((word) => word.split(/=(.*)/, 2))));
  return { token, labels: stamped.data ?? refuse(describeFaults(stamped.error as NonNullable<typeof stamped.error>)) };
}

/** Reads the whole file or none of it. An error names the line and never quotes it. */
export async function readTokenFile(path: string): Promise<ConfiguredToken[]> {
  const lines = (await readLines(path, "a file of tokens")).filter(({ text }) => /[^\s,;"]/.test(text));
  const firstSeen = new Map<string, number>();
  return lines.map((line) => {
    const entry = parseLine(path, line);
    const earlier = firstSeen.get(entry.token);
    if (earlier)
      throw new Problem(`${path}: lines ${earlier} and ${line.number} hold the same token. Each host needs its own.`);
    firstSeen.set(entry.token, line.number);
    return entry;
  });
}
