// The one check of a task's parameters and files. The dashboard's form, the server and the agent all run it.
// The dashboard has no zod, so this must import no schema.

import type { ParamSpec, Signature } from "./entities/signature.ts";
import { PRINTABLE, TEXT_LENGTH } from "./patterns.ts";

export type ParamValue = string | number | boolean | string[];

/** What a task gives. Only the names of its files matter here. */
export interface Inputs {
  action: string;
  params: Record<string, unknown>;
  files: object;
}

/** The message never quotes a value, which may be a secret. */
export interface InputFault {
  kind: "parameter" | "file";
  name: string;
  message: string;
}

const TRUE = /^(true|1|yes|on|y|enabled)$/i;
const FALSE = /^(false|0|no|off|n|disabled)$/i;
/** Tools take these for an option, a file of options or a home folder. */
const OPTION = /^\s*[-+@~]/;
/** Also inside a value such as `log=/etc/x` or `file:../x`. A last part of `.` could join a dot that follows it. */
const ESCAPING_PATH = /(^|[\s=:,;@'"])([/\\]|~)|(^|[\s=:,;@'"/\\])(\.\.($|[\s,;'"/\\])|\.$)/;
/** Nothing here ends a word, a quoted string or an item of a list, or starts a substitution, in any common language. */
export const WORD = /^[\p{L}\p{M}\p{N}_.:/+@-]+$/u;

/** The command line gives every value as text, and a program may give a number or a boolean. */
export function asText(value: unknown): string | undefined {
  return ["string", "number", "boolean"].includes(typeof value) ? String(value) : undefined;
}

export function readLine(text = ""): string | undefined {
  return text && text.length <= TEXT_LENGTH && PRINTABLE.test(text) ? text : undefined;
}

function readFlag(text = ""): boolean | undefined {
  return TRUE.test(text) || (FALSE.test(text) ? false : undefined);
}

export function readInteger(text = ""): number | undefined {
  const [, sign, digits] = /^(-?)(\d+|0x[\da-f]+)$/i.exec(text.trim()) ?? [];
  return Number.isSafeInteger(Number(digits)) ? Number(digits) * (sign ? -1 : 1) : undefined;
}

/** The text, if it is a regular expression. */
export function asPattern(text: string | undefined): string | undefined {
  try {
    return text && new RegExp(text) ? text : undefined;
  } catch (error) {
    if (error instanceof SyntaxError) return undefined;
    throw error;
  }
}

interface ParamType {
  expected(spec: ParamSpec): string;
  read(value: unknown, spec: ParamSpec): ParamValue | undefined;
}

const types: Record<ParamSpec["type"], ParamType> = {
  text: {
    expected: ({ pattern, word }) =>
      `one line of 1 to ${TEXT_LENGTH} characters${pattern ? ` that matches ${pattern}` : ""}, ` +
      "not starting with - + @ or ~, and with no absolute path or .. in it" +
      (word
        ? ". As part of a command it may hold only letters, digits and _ . : / + @ -, unless the host's config lists more in its pattern"
        : ""),
    read(value, { pattern, word, default: fallback }) {
      const text = readLine(asText(value));
      if (!text || OPTION.test(text) || ESCAPING_PATH.test(text)) return undefined;
      if (asPattern(pattern) && !new RegExp(`^(?:${pattern})$`).test(text)) return undefined;
      // The default comes from the config, so it is trusted.
      return !word || text === fallback || WORD.test(text) ? text : undefined;
    },
  },
  integer: {
    expected: ({ min = 0, max }) => `a whole number from ${min}${max === undefined ? " up" : ` to ${max}`}`,
    read(value, { min = 0, max = Infinity }) {
      const number = readInteger(asText(value));
      return number !== undefined && number >= min && number <= max ? number : undefined;
    },
  },
  flag: { expected: () => "true or false", read: (value) => readFlag(asText(value)) },
  choice: {
    expected: ({ choices = [] }) => `one of ${choices.join(", ")}`,
    read: (value, { choices = [] }) => choices.find((each) => each === asText(value)),
  },
  string: { expected: () => "text", read: asText },
  regex: { expected: () => "a regular expression", read: (value) => asPattern(asText(value)) },
  command: {
    expected: () => "a list of a program and its arguments",
    read: (value) =>
      Array.isArray(value) && value[0] && value.every((word) => typeof word === "string" && !word.includes("\0"))
        ? value
        : undefined,
  },
};

/** What a value has to be, in words that can follow "must be". */
export function expectedOf(spec: ParamSpec): string {
  return types[spec.type].expected(spec);
}

/** The value in its type. Undefined if it is not what `expectedOf` describes. */
export function readParam(spec: ParamSpec, value: unknown): ParamValue | undefined {
  return types[spec.type].read(value, spec);
}

export function isRequired(spec: ParamSpec): boolean {
  return !spec.optional && spec.default === undefined;
}

function unknownNames(action: string, kind: InputFault["kind"], given: object, known: object): InputFault[] {
  const names = Object.keys(known).join(", ") || "none";
  const name = Object.keys(given).find((each) => !Object.hasOwn(known, each));
  if (name === undefined) return [];
  return [
    { kind, name, message: `${action} has no ${kind} ${JSON.stringify(name.slice(0, 64))}. It takes: ${names}.` },
  ];
}

/** A task's parameters, typed and with their defaults, and what is wrong with its inputs. Unknown names come first. */
export function readInputs(
  { action, params, files }: Inputs,
  signature: Signature,
): { values: Map<string, ParamValue>; faults: InputFault[] } {
  const faults = unknownNames(action, "parameter", params, signature.params ?? {});
  if (!signature.any_files) faults.push(...unknownNames(action, "file", files, signature.files ?? {}));
  for (const [name, { optional }] of Object.entries(signature.files ?? {})) {
    if (!optional && !Object.hasOwn(files, name))
      faults.push({ kind: "file", name, message: `${action} needs the file ${name}.` });
  }
  const values = new Map<string, ParamValue>();
  const refuse = (name: string, message: string): unknown => faults.push({ kind: "parameter", name, message });
  for (const [name, spec] of Object.entries(signature.params ?? {})) {
    const given = Object.hasOwn(params, name) ? (params[name] ?? undefined) : undefined;
    const value = given === undefined ? spec.default : readParam(spec, given);
    if (value !== undefined) values.set(name, value);
    else if (given !== undefined) refuse(name, `The parameter ${name} must be ${expectedOf(spec)}.`);
    else if (!spec.optional) refuse(name, `${action} needs the parameter ${name}: ${expectedOf(spec)}.`);
  }
  const { needs_any_of: [first, ...others] = [] } = signature;
  if (first && faults.length === 0 && ![first, ...others].some((name) => values.has(name)))
    refuse(first, `${action} needs at least one of the parameters ${[first, ...others].join(", ")}.`);
  return { values, faults };
}

/** A signature on one line, such as `suite=smoke|full (default smoke), file firmware`. */
export function describeSignature({ params = {}, files = {}, any_files }: Signature): string {
  const optional = (is: boolean | undefined): string => (is ? " (optional)" : "");
  const parts = [
    ...Object.entries(params).map(([name, spec]) => {
      const value = spec.choices?.join("|") ?? (spec.type === "flag" ? "true|false" : spec.type.toUpperCase());
      return `${name}=${value}${spec.default === undefined ? optional(spec.optional) : ` (default ${spec.default})`}`;
    }),
    ...Object.entries(files).map(([name, file]) => `file ${name}${optional(file.optional)}`),
    ...(any_files ? ["any files"] : []),
  ];
  return parts.join(", ") || "no parameters or files";
}
