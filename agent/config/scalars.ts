import ms from "ms";
import { z } from "zod";

// The file is parsed with every scalar left as text, so 0403 and 0001 arrive as they were typed. Editors parse it as
// ordinary YAML, so the JSON Schema has to allow numbers and booleans wherever such text might look like one.

/**
 * A scalar that `read` turns into its value, or refuses by returning undefined. `expected` is the error's text, and
 * `forEditors` narrows the JSON Schema.
 */
export function scalar<Value>(
  expected: string,
  read: (text: string) => Value | undefined,
  forEditors: z.GlobalMeta = {},
): z.ZodType<Value> {
  return z
    .union([z.string(), z.number(), z.boolean()], { error: `expected ${expected}` })
    .meta(forEditors)
    .transform((input, context) => {
      const value = read(String(input).trim());
      if (value === undefined) context.addIssue(`expected ${expected}`);
      return value as Value;
    });
}

export function textLike(expected: string, shape: z.ZodType<string>): z.ZodType<string> {
  return scalar(expected, (text) => shape.safeParse(text).data);
}

export function oneOf<const Choice extends string | number>(...choices: Choice[]): z.ZodType<Choice> {
  const read = (text: string): Choice | undefined => choices.find((choice) => String(choice) === text.toLowerCase());
  return scalar(`one of ${choices.join(", ")}`, read, { enum: choices });
}

export function wholeNumber(minimum: number, maximum: number): z.ZodType<number> {
  const read = (text: string): number | undefined =>
    /^\d+$/.test(text) && Number(text) >= minimum && Number(text) <= maximum ? Number(text) : undefined;
  return scalar(`a whole number from ${minimum} to ${maximum}`, read, { minimum, maximum, pattern: "^\\d+$" });
}

const DURATION = /^(0|\d+(\.\d+)? ?(ms|s|m|h|d))$/;

/** A time with its unit, as milliseconds. Only 0 needs no unit. */
export function timeSpan(examples: string, leastMs: number, most: ms.StringValue): z.ZodType<number> {
  const read = (text: string): number | undefined => {
    const millis = DURATION.test(text) ? ms(text as ms.StringValue) : -1;
    return millis >= leastMs && millis <= ms(most) ? millis : undefined;
  };
  return scalar(`a time with its unit, such as ${examples}, of at most ${most}`, read, { pattern: DURATION.source });
}

export const truth = z.stringbool();
export const flag = scalar("true or false", (text) => truth.safeParse(text).data, { enum: [true, false] });

const USB_ID = /^(?:0[xX])?([0-9a-fA-F]{1,4})$/;

/** Always hexadecimal, as lsusb prints it. */
export const usbId = scalar(
  "up to four hexadecimal digits, such as 0403",
  (text) => USB_ID.exec(text)?.[1]?.toLowerCase().padStart(4, "0"),
  { pattern: USB_ID.source },
);

/** A list that may be left out, or left empty as when all its entries are commented out. */
export function section<Item extends z.ZodType>(item: Item, most: number): z.ZodType<z.output<Item>[]> {
  return z
    .array(item)
    .max(most)
    .nullish()
    .transform((items) => items ?? []);
}
