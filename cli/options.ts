import { join } from "node:path";
import { InvalidArgumentError, Option } from "commander";
import envPaths from "env-paths";
import ms from "ms";

const userFolders = envPaths("muster", { suffix: "" });

export const defaultDataDir = join(userFolders.data, "server");
export const defaultStateDir = join(userFolders.data, "agent");
export const cacheDir = userFolders.cache;

/** An option that can also be set by its variable: `--data-dir` by `MUSTER_DATA_DIR`. */
export function setting(flags: string, description: string): Option {
  const option = new Option(flags, description);
  return option.env(`MUSTER_${option.name().replaceAll("-", "_").toUpperCase()}`);
}

export function wholeNumber(min: number, max: number): (text: string) => number {
  return (text) => {
    if (/^\d+$/.test(text.trim()) && Number(text) >= min && Number(text) <= max) return Number(text);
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
