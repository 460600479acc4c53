import { Problem } from "../../schemas/errors.ts";
import { describeFaults, type Labels, labels } from "../../schemas/fields.ts";
import { configuredToken } from "../../schemas/operations/controller.ts";
import { type NumberedLine, readLines } from "../line-file.ts";

const FORM = "Write one token a line, with any labels after it: TOKEN site=berlin pool=ci";
/** Spreadsheets put commas, semicolons or tabs between cells, and may quote each. */
const SEPARATORS = /[\s,;]+/;

/** One word or several in camel case, perhaps numbered; or a number such as a date. */
const WORD = /^(?:[A-Z]?[a-z]+(?:[A-Z][a-z]{2,})*(?:I[dD])?|[A-Z]+)\d{0,4}$|^\d{0,8}$/;

export interface ConfiguredToken {
  token: string;
  labels: Labels;
}

/**
 * A heading or its underline, taken for a token, would be one that anybody can guess. Below the first line a heading
 * must also say "token", since among thousands of random tokens one looks like words by chance.
 */
function isHeading(text: string, first: boolean): boolean {
  if (/^[\p{P}\p{S}]+$/u.test(text)) return true;
  const words = text.split(/[^A-Za-z0-9]/).every((piece) => WORD.test(piece)) && /[g-z]/i.test(text);
  return words && (first || /token/i.test(text));
}

export function parseTokenLine(path: string, { number, text }: NumberedLine, first: boolean): ConfiguredToken {
  const refuse = (reason: string): never => {
    throw new Problem(`${path}, line ${number}: ${reason}. ${FORM}`);
  };
  const [token = "", ...words] = text
    .split(SEPARATORS)
    .map((word) => word.replace(/^(["'])(.*)\1$/, "$2"))
    .filter(Boolean);
  // Base64 has = at its end alone.
  if (/=[^=]/.test(token)) refuse("there is a label where the token should be");
  if (token.startsWith("muster://")) refuse("this is a join string, whose token the server made and already knows");
  if (isHeading(token, first)) refuse("this reads as a heading, not as a random token. Remove it, or start it with #");
  const checked = configuredToken.safeParse(token);
  if (!checked.success) refuse(describeFaults(checked.error));
  if (words.some((word) => word.indexOf("=") < 1 || /["'\p{Pi}\p{Pf}]/u.test(word))) {
    refuse("what follows the token is not key=value, with no spaces or quotes inside");
  }
  const stamped = labels.safeParse(Object.fromEntries(words.map((word) => word.split(/=(.*)/, 2))));
  return { token, labels: stamped.data ?? refuse(describeFaults(stamped.error as NonNullable<typeof stamped.error>)) };
}

/** Reads the whole file or none of it. An error names the line and never quotes it. */
export async function readTokenFile(path: string): Promise<ConfiguredToken[]> {
  const lines = (await readLines(path, "a file of tokens")).filter(({ text }) => /[^\s,;"]/.test(text));
  const firstSeen = new Map<string, number>();
  return lines.map((line, index) => {
    const entry = parseTokenLine(path, line, index === 0);
    const earlier = firstSeen.get(entry.token);
    if (earlier)
      throw new Problem(`${path}: lines ${earlier} and ${line.number} hold the same token. Each host needs its own.`);
    firstSeen.set(entry.token, line.number);
    return entry;
  });
}
