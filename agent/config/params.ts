import { z } from "zod";
import type { ParamSpec } from "../../schemas/entities/signature.ts";
import { asPattern, expectedOf, readInteger, readLine, readParam } from "../../schemas/inputs.ts";
import { flag, oneOf, scalar } from "./scalars.ts";

/** One parameter of an action. */
export interface Param extends ParamSpec {
  /** The argument that a flag stands for when it is true. */
  arg?: string | undefined;
}

/** False for a pattern with a wildcard, such as `.{1,40}` or `[^#]+`, which allows characters that it does not list. */
function listsCharacters(pattern: string): boolean {
  const tokens = pattern.match(/\\.|\[(\\.|[^\]])*\]|./gs) ?? [];
  return !tokens.some((token) => /^(\.$|\[\^)/.test(token) || token.match(/\\./g)?.some((each) => /[SWD]/.test(each)));
}

/** Whether it is text with no list of allowed characters, which a placeholder may use only as one word. */
export function isFreeText(param: Param | undefined): boolean {
  return param?.type === "text" && !(param.pattern !== undefined && listsCharacters(param.pattern));
}

const word = scalar("text", readLine);
const integer = scalar("a whole number", readInteger);
const keysOfType = { pattern: "text", min: "integer", max: "integer", choices: "choice", arg: "flag" } as const;

export const param = z
  .strictObject({
    type: oneOf("text", "integer", "flag", "choice"),
    default: word.optional(),
    optional: flag.optional().describe("It may be left out, and then so is each argument that names it."),
    pattern: scalar("a regular expression", asPattern)
      .optional()
      .describe("What all of a text must match. One without a wildcard also lets a placeholder hold more than a word."),
    min: integer.optional().describe("The default is 0, since a negative number looks like an option."),
    max: integer.optional(),
    choices: z.array(word).min(1).optional(),
    arg: word.optional().describe("The argument that a flag stands for. It is left out when the flag is false."),
  })
  .meta({ id: "param" })
  .transform((entry, context): Param => {
    const refuse = (key: string, message: string): void => context.addIssue({ code: "custom", path: [key], message });
    for (const [key, type] of Object.entries(keysOfType)) {
      if (key in entry && entry.type !== type) refuse(key, `expected only with \`type: ${type}\``);
    }
    if (entry.type === "choice" && !entry.choices) refuse("choices", "expected the list of choices");
    if (entry.max !== undefined && entry.max < (entry.min ?? 0)) refuse("max", `expected at least ${entry.min ?? 0}`);
    const { default: given, ...typed } = entry;
    const fallback = given === undefined ? (entry.type === "flag" ? false : undefined) : readParam(typed, given);
    if (given !== undefined && fallback === undefined) refuse("default", `expected ${expectedOf(typed)}`);
    return { ...typed, default: fallback as Param["default"] };
  });
