import { z } from "zod";
import { limits } from "./limits.ts";
import { ID, IDENTIFIER, LABEL_KEY, NOT_A_ROLE_NAME, NOT_AN_ID, PRINTABLE, ROLE_NAME } from "./patterns.ts";

// Patterns are published in JSON Schemas, so they keep to what other languages can compile: `\p{…}` is not among that.
// biome-ignore lint/suspicious/noControlCharactersInRegex: it refuses them
const NO_CONTROLS = /^[^\x00-\x1f\x7f-\x9f]*$/;
const NOT_PRINTABLE = "must be valid Unicode text without control characters";

export function printable(min: number, max: number): z.ZodString {
  return z
    .string()
    .min(min)
    .max(max)
    .regex(NO_CONTROLS, { error: NOT_PRINTABLE, abort: true })
    .refine((text) => PRINTABLE.test(text), NOT_PRINTABLE);
}

/** Text that is stored and compared as it is. BSON would turn half of a surrogate pair into other text. */
export function opaque(min: number, max: number): z.ZodString {
  return z
    .string()
    .min(min)
    .max(max)
    .refine((text) => text.isWellFormed(), "must be valid Unicode text");
}

export const id = z.string().regex(ID, NOT_AN_ID);
export const name = printable(1, limits.nameLength);
export const secret = opaque(32, 128);
export const time = z.iso.datetime();
export const identifier = z
  .string()
  .regex(IDENTIFIER, "must be 1 to 64 letters, digits or . _ : / -, and start with no punctuation");

export const roleName = z.string().regex(ROLE_NAME, NOT_A_ROLE_NAME);

export const labelKey = z
  .string()
  .max(limits.labelKeyLength)
  .regex(LABEL_KEY, "a label's key must be letters, digits or . _ / -, and start with no punctuation");
export const labelValue = printable(0, limits.labelValueLength);

export type Labels = Record<string, string>;

/** Checks a map's keys as they were sent: zod's record would drop `__proto__` without a word. */
export function boundedMap<Value extends z.ZodType>(
  key: z.ZodString,
  value: Value,
  most: number,
): z.ZodType<Record<string, z.output<Value>>, Record<string, z.input<Value>>> {
  return z.preprocess(
    (input: Record<string, z.input<Value>>, context) => {
      if (typeof input !== "object" || input === null || Array.isArray(input)) return input;
      const keys = Object.keys(input);
      if (keys.length > most) context.addIssue(`must have at most ${most} entries`);
      else if (keys.includes("__proto__")) context.addIssue("must not have the key __proto__");
      return input;
    },
    z.record(key, value),
  );
}

export const labels: z.ZodType<Labels, Labels> = boundedMap(labelKey, labelValue, limits.labels);

export type JsonObject = Record<string, unknown>;

function faultInJson(value: unknown, depth: number, refuseKey: (key: string) => boolean): string | undefined {
  if (typeof value !== "object" || value === null) return undefined;
  if (depth > limits.jsonDepth) return `must nest at most ${limits.jsonDepth} levels deep`;
  const refused = Array.isArray(value) ? undefined : Object.keys(value).find(refuseKey);
  if (refused !== undefined) return `must not have the key ${refused.slice(0, 40)}`;
  for (const child of Object.values(value)) {
    const fault = faultInJson(child, depth + 1, refuseKey);
    if (fault) return fault;
  }
  return undefined;
}

function faultInSize(value: unknown, maxBytes: number): string | undefined {
  return Buffer.byteLength(JSON.stringify(value) ?? "") > maxBytes
    ? `must be at most ${maxBytes} bytes of JSON`
    : undefined;
}

/** Free-form data, bounded in size and depth, whose keys could never be taken for a query operator or a prototype. */
export function jsonObject(maxBytes: number): z.ZodType<JsonObject, JsonObject> {
  return z.preprocess(
    (input: JsonObject, context) => {
      const fault =
        faultInJson(input, 1, (key) => key === "__proto__" || key.startsWith("$")) ?? faultInSize(input, maxBytes);
      if (fault) context.addIssue(fault);
      return input;
    },
    z.record(z.string(), z.unknown()),
  );
}

/** Any JSON, bounded in size and depth. It is stored as text, so its keys are free. */
export function jsonValue(maxBytes: number): z.ZodType<unknown> {
  return z.unknown().superRefine((input, context) => {
    const fault = faultInJson(input, 1, () => false) ?? faultInSize(input, maxBytes);
    if (fault) context.addIssue(fault);
  });
}

/** The first few faults that zod found, each behind the path of its field. Values are left out: they may be secrets. */
export function describeFaults(error: z.ZodError): string {
  return error.issues
    .slice(0, 3)
    .map((issue) => {
      const message = issue.code === "invalid_key" ? (issue.issues[0]?.message ?? issue.message) : issue.message;
      return issue.path.length > 0 ? `${issue.path.map(String).join(".").slice(0, 120)}: ${message}` : message;
    })
    .join("; ");
}
