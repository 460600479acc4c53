import { z } from "zod";
import { boundedMap, identifier, opaque, printable } from "../fields.ts";
import { limits } from "../limits.ts";
import { TEXT_LENGTH } from "../patterns.ts";
import { inputName } from "./task.ts";

const MOST_PARAMS = 64;

const text = printable(1, TEXT_LENGTH);

export const paramSpec = z.object({
  type: z
    .enum(["text", "integer", "flag", "choice", "string", "regex", "command"])
    .describe("The last three are for built-in actions: any text, a regular expression, and a list of words."),
  optional: z.boolean().optional().describe("It may be left out. So may one with a default."),
  default: z
    .union([text, z.int(), z.boolean()])
    .optional()
    .describe("An agent keeps the default of a configured text or integer to itself, since it may be a secret."),
  choices: z.array(text).optional(),
  min: z.int().optional(),
  max: z.int().optional(),
  pattern: opaque(1, limits.signatureBytes).optional().describe("What all of a text must match."),
  word: z.boolean().optional().describe("The text becomes part of a command, so it must be one plain word."),
});

/** The parameters and files that an action takes. */
export const signature = z.object({
  params: boundedMap(inputName, paramSpec, MOST_PARAMS).optional(),
  files: boundedMap(inputName, z.object({ optional: z.boolean().optional() }), limits.inputFiles).optional(),
  any_files: z.boolean().optional().describe("It takes files of any name."),
  needs_any_of: z.array(inputName).optional().describe("At least one of these parameters must be given."),
});

export function signaturesFit(signatures: object): boolean {
  return new TextEncoder().encode(JSON.stringify(signatures)).length <= limits.signatureBytes;
}

export const signatures = boundedMap(identifier, signature, limits.actionsPerDevice).refine(
  signaturesFit,
  `must be at most ${limits.signatureBytes} bytes of JSON`,
);

/** An action as some devices have it. Where devices differ, one name has several of these. */
export const actionVariant = z.object({
  action: z.string(),
  signature: signature
    .nullable()
    .describe("Null if their hosts do not publish it, so that only they can check a task."),
  devices: z.int().describe("How many of the matching devices have it in this form."),
});

export type ParamSpec = z.infer<typeof paramSpec>;
export type Signature = z.infer<typeof signature>;
export type Signatures = Record<string, Signature>;
export type ActionVariant = z.infer<typeof actionVariant>;
