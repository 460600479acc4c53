import { Problem } from "../../schemas/errors.ts";
import type { Labels } from "../../schemas/fields.ts";
import { parseSelector } from "../../schemas/selector.ts";

/** Labels as they are typed: `key=value` between commas, quoted as in a selector. */
export function parseLabels(text: FormDataEntryValue | null): Labels {
  const pairs = parseSelector(String(text ?? "")).map(({ key, negated, values }) => {
    if (negated || values?.length !== 1) throw new Problem(`Write the label ${key} as ${key}=VALUE.`);
    return [key, values[0] as string] as const;
  });
  return uniquelyNamed(pairs, "label");
}

export function uniquelyNamed<Value>(pairs: (readonly [string, Value])[], noun: string): Record<string, Value> {
  const repeated = pairs.find(([name], index) => pairs.findIndex(([other]) => other === name) < index);
  if (repeated) throw new Problem(`The ${noun} ${repeated[0]} is given twice. Remove one.`);
  return Object.fromEntries(pairs);
}
