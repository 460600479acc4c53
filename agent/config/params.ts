import { z } from "zod";
import { printable } from "../../schemas/fields.ts";
import { isSyntaxError } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";
import { flag, oneOf, scalar, truth } from "./scalars.ts";

export type ParamValue = string | number | boolean | string[];

/** One parameter of an action. `read` gives undefined for a value that is not what `expected` describes. */
export interface Param {
  expected: string;
  read(value: unknown): ParamValue | undefined;
  default?: ParamValue | undefined;
  optional?: boolean | undefined;
  /** The argument that a flag stands for when it is true. */
  arg?: string | undefined;
  /** Set for free text with no list of allowed characters: the stricter check for its use in a placeholder. */
  asArgument?: Pick<Param, "expected" | "read">;
}

const TEXT_LENGTH = 1024;
const plainText = printable(1, TEXT_LENGTH);

/** Tools take these for an option, a file of options or a home folder. */
const OPTION = /^\s*[-+@~]/;
/** Also inside a value such as `log=/etc/x` or `file:../x`. A last part of `.` could join a dot that follows it. */
const ESCAPING_PATH = /(^|[\s=:,;@'"])([/\\]|~)|(^|[\s=:,;@'"/\\])(\.\.($|[\s,;'"/\\])|\.$)/;

/** Nothing here ends a word, a quoted string or an item of a list, or starts a substitution, in any common language. */
const WORD = /^[\p{L}\p{M}\p{N}_.:/+@-]+$/u;

/** The command line gives every value as text, and a program may give a number or a boolean. */
export function asText(value: unknown): string | undefined {
  return ["string", "number", "boolean"].includes(typeof value) ? String(value) : undefined;
}

function readInteger(text = ""): number | undefined {
  const [, sign, digits] = /^(-?)(\d+|0x[\da-f]+)$/i.exec(text.trim()) ?? [];
  return Number.isSafeInteger(Number(digits)) ? Number(digits) * (sign ? -1 : 1) : undefined;
}

export function integerParam(min = 0, max = Number.MAX_SAFE_INTEGER): Param {
  return {
    expected: `a whole number from ${min}${max === Number.MAX_SAFE_INTEGER ? " up" : ` to ${max}`}`,
    read(value) {
      const number = readInteger(asText(value));
      return number !== undefined && number >= min && number <= max ? number : undefined;
    },
  };
}

export function choiceParam(choices: string[]): Param {
  return { expected: `one of ${choices.join(", ")}`, read: (value) => choices.find((each) => each === asText(value)) };
}

/** False for a pattern with a wildcard, such as `.{1,40}` or `[^#]+`, which allows characters that it does not list. */
function listsCharacters(pattern: string): boolean {
  const tokens = pattern.match(/\\.|\[(\\.|[^\]])*\]|./gs) ?? [];
  return !tokens.some((token) => /^(\.$|\[\^)/.test(token) || token.match(/\\./g)?.some((each) => /[SWD]/.test(each)));
}

function textParam(pattern?: string, fallback?: string): Param {
  const line = lineParam(pattern);
  if (pattern !== undefined && listsCharacters(pattern)) return line;
  const expected =
    `${line.expected}. As part of a command it may hold only letters, digits and _ . : / + @ -, ` +
    "unless the host's config lists more in its pattern";
  function read(value: unknown): ParamValue | undefined {
    const text = line.read(value) as string | undefined;
    // The default comes from the config, so it is trusted.
    return text && (text === fallback || WORD.test(text)) ? text : undefined;
  }
  return { ...line, asArgument: { expected, read } };
}

function lineParam(pattern?: string): Param {
  const shape = pattern === undefined ? undefined : new RegExp(`^(?:${pattern})$`);
  return {
    expected:
      `one line of 1 to ${TEXT_LENGTH} characters${shape ? ` that matches ${pattern}` : ""}, ` +
      "not starting with - + @ or ~, and with no absolute path or .. in it",
    read(value) {
      const text = plainText.safeParse(asText(value)).data;
      return text && !OPTION.test(text) && !ESCAPING_PATH.test(text) && (shape?.test(text) ?? true) ? text : undefined;
    },
  };
}

const flagParam: Param = { expected: "true or false", read: (value) => truth.safeParse(asText(value)).data };

/** The text, if it is a regular expression. */
export function asPattern(text: string | undefined): string | undefined {
  return text && tryIgnoring(isSyntaxError, () => new RegExp(text)) ? text : undefined;
}

const word = scalar("text", (text) => plainText.safeParse(text).data);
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
    const typed = {
      text: textParam(entry.pattern, entry.default),
      integer: integerParam(entry.min, entry.max),
      choice: choiceParam(entry.choices ?? []),
      flag: { ...flagParam, default: false, arg: entry.arg },
    }[entry.type];
    const fallback = entry.default === undefined ? typed.default : typed.read(entry.default);
    if (entry.default !== undefined && fallback === undefined) refuse("default", `expected ${typed.expected}`);
    return { ...typed, default: fallback, optional: entry.optional };
  });
