import { InvalidArgumentError, Option } from "commander";
import ms from "ms";
import type { Labels } from "../schemas/fields.ts";

export { cacheDir, defaultDataDir, defaultStateDir } from "../system/user-folders.ts";

/** An option that can also be set by its variable: `--data-dir` by `MUSTER_DATA_DIR`. */
export function setting(flags: string, description: string): Option {
  const option = new Option(flags, description);
  const variable = `MUSTER_${option.name().replaceAll("-", "_").toUpperCase()}`;
  // Commander takes any value at all for "on", and an empty one for a setting.
  const off = option.isBoolean() ? /^(0|false|no|off|)$/i : /^$/;
  if (off.test(process.env[variable] ?? "")) delete process.env[variable];
  return option.env(variable);
}

/** For a command that works on one device of a reservation. `reservationFor` takes its value. */
export function roleOption(): Option {
  return new Option("--as <role>", "which device, in a reservation of several");
}

/** An action whose code is imported only when its command runs. It gets the command's arguments, then its flags. */
export function lazy<Args extends unknown[]>(
  load: () => Promise<(...args: Args) => Promise<void>>,
): (...args: Args) => Promise<void> {
  return async (...args) => (await load())(...args);
}

export function wholeNumber(min: number, max: number): (text: string) => number {
  return (text) => {
    if (/^-?\d+$/.test(text.trim()) && Number(text) >= min && Number(text) <= max) return Number(text);
    throw new InvalidArgumentError(`Give a whole number from ${min} to ${max}.`);
  };
}

/** Milliseconds. A unit is required, since a bare number could mean any. */
export function duration(text: string): number {
  const value = /[a-z]$/i.test(text) ? ms(text as ms.StringValue) : undefined;
  if (value !== undefined && value >= 1) return Math.round(value);
  throw new InvalidArgumentError("Give a time with its unit, such as 90s, 30m, 12h or 7d.");
}

/** Gathers an option that may be given several times. */
export function repeated(value: string, earlier: string[] = []): string[] {
  return [...earlier, value];
}

/** Gathers `key=value` pairs. The value is all that follows the first `=`. */
export function keyValue(text: string, earlier: Labels = {}): Labels {
  const equals = text.indexOf("=");
  if (equals < 1) throw new InvalidArgumentError("Write it as key=value.");
  return { ...earlier, [text.slice(0, equals)]: text.slice(equals + 1) };
}
