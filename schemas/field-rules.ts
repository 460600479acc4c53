import type { z } from "zod";

/** Which fields of an object must be given. It is a part of JSON Schema, so a published schema can say the same. */
export type FieldRule = { required: string[] } | { oneOf: FieldRule[] } | { anyOf: FieldRule[] };

function ruleOf(rule: FieldRule | string): FieldRule {
  return typeof rule === "string" ? { required: [rule] } : rule;
}

export function oneOf(...rules: (FieldRule | string)[]): FieldRule {
  return { oneOf: rules.map(ruleOf) };
}

export function anyOf(...rules: (FieldRule | string)[]): FieldRule {
  return { anyOf: rules.map(ruleOf) };
}

function obeys(fields: Record<string, unknown>, rule: FieldRule): boolean {
  if ("required" in rule) return rule.required.every((name) => fields[name] !== undefined);
  if ("anyOf" in rule) return rule.anyOf.some((each) => obeys(fields, each));
  return rule.oneOf.filter((each) => obeys(fields, each)).length === 1;
}

/** For an object schema's `apply`. It adds the rules, each of which stands under the error that it gives. */
export function requiring(rules: Record<string, FieldRule>): <Schema extends z.ZodObject>(schema: Schema) => Schema {
  return (schema) =>
    Object.entries(rules)
      .reduce((checked, [error, rule]) => checked.refine((fields) => obeys(fields, rule), { error }), schema)
      .meta({ allOf: Object.values(rules) });
}
