import type { Labels } from "../../schemas/fields.ts";
import { limits } from "../../schemas/limits.ts";
import { LABEL_KEY, PRINTABLE } from "../../schemas/patterns.ts";
import { FieldProblem } from "../ui/dialog.tsx";

/** A plain value ends at a comma, or at the space before the next `key=`. */
const LABEL = /([^\s,=]+)\s*=(?:\s*("(?:[^"\\]|\\.)*")|([^,="]*?))(?:\s*,[\s,]*|\s+(?=[^\s,=]+\s*=)|\s*$)/y;

function refuse(message: string): never {
  throw new FieldProblem("labels", message);
}

function refuseUnreadable(rest: string): never {
  const [first = ""] = rest.split(/[\s,]/);
  if (LABEL_KEY.test(first)) refuse(`The label ${first} has no value. Write ${first}=VALUE.`);
  refuse(
    `"${rest.slice(0, 40)}" is not a label. Write key=value, with "double quotes" around a value that holds , or =.`,
  );
}

/** The field `labels`, as it is typed: `key=value` between commas or spaces, with quotes as in a selector. */
export function parseLabels(entry: FormDataEntryValue | null): Labels {
  const text = String(entry ?? "").trim();
  const labels = new Map<string, string>();
  for (let position = 0; position < text.length; position = LABEL.lastIndex) {
    LABEL.lastIndex = position;
    const [, key = "", quoted, plain = ""] = LABEL.exec(text) ?? refuseUnreadable(text.slice(position));
    const value = quoted ? quoted.slice(1, -1).replace(/\\(.)/g, "$1") : plain.trim();
    if (!LABEL_KEY.test(key) || key.length > limits.labelKeyLength) {
      refuse(
        `"${key.slice(0, 40)}" cannot be a label's key. Use up to ${limits.labelKeyLength} letters, digits and . _ / -, starting with a letter or a digit.`,
      );
    }
    if (!value && (!quoted || key === "pool")) refuse(`The label ${key} has no value. Write ${key}=VALUE.`);
    if (!quoted && /^['\p{Pi}\p{Pf}]/u.test(value)) refuse(`Put the value of ${key} in "double quotes", or in none.`);
    if (!PRINTABLE.test(value) || value.length > limits.labelValueLength)
      refuse(`The value of ${key} must be plain text of at most ${limits.labelValueLength} characters.`);
    if (labels.has(key)) refuse(`The label ${key} is given twice. Remove one.`);
    labels.set(key, value);
  }
  if (labels.size > limits.labels) refuse(`Give at most ${limits.labels} labels.`);
  return Object.fromEntries(labels);
}
