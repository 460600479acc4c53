import { z } from "zod";

// The file is parsed with every scalar left as text, so 0403 and 0001 arrive as they were typed. Editors parse it as
// ordinary YAML, so the JSON Schema has to allow numbers and booleans wherever such text might look like one.

/** A scalar that `read` turns into its value, or refuses by returning undefined. `expected` words the refusal. */
export function scalar<Value>(expected: string, read: (text: string) => Value | undefined): z.ZodType<Value> {
  return z
    .union([z.string(), z.number(), z.boolean()], { error: `expected ${expected}` })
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
  return scalar(`one of ${choices.join(", ")}`, (text) =>
    choices.find((choice) => String(choice) === text.toLowerCase()),
  ).meta({ examples: choices });
}

export function wholeNumber(min: number, max: number): z.ZodType<number> {
  return scalar(`a whole number from ${min} to ${max}`, (text) =>
    /^\d+$/.test(text) && Number(text) >= min && Number(text) <= max ? Number(text) : undefined,
  );
}

export const flag = scalar("true or false", (text) => z.stringbool().safeParse(text).data).meta({
  examples: [true, false],
});

/** Always hexadecimal, as lsusb prints it. */
export const usbId = scalar("up to four hexadecimal digits, such as 0403", (text) =>
  /^(?:0x)?([0-9a-f]{1,4})$/.exec(text.toLowerCase())?.[1]?.padStart(4, "0"),
);

/** A list that may be left out, or left empty as when all its entries are commented out. */
export function section<Item extends z.ZodType>(item: Item, most: number): z.ZodType<z.output<Item>[]> {
  return z
    .array(item)
    .max(most)
    .nullish()
    .transform((items) => items ?? []);
}
