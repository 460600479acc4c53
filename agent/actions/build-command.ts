import { resolve } from "node:path";
import type { Vars } from "../config/device-values.ts";
import type { Param } from "../config/params.ts";
import { fillIn, isFact, placeholdersIn, variableSuffix } from "../config/placeholders.ts";
import type { Params } from "./check-inputs.ts";
import type { Facts } from "./device-facts.ts";

/** The only variables that a program inherits, since the agent's environment may hold a join token. */
const INHERITED = ["PATH", "HOME", "USER", "LANG", "TZ"];

/** A command as the config gives it. */
export interface CommandTemplate {
  params?: Record<string, Param> | null | undefined;
  run?: string[] | undefined;
  env?: Record<string, string> | null | undefined;
}

export interface PlaceholderValues {
  facts: Facts;
  vars?: Vars;
  params?: Params;
  /** The path of each input. */
  files?: Map<string, string>;
  /** The loopback port that the action declared. */
  forward?: number | undefined;
  outDir: string;
  configDir: string;
}

export function templatesOf({ run = [], env }: CommandTemplate): string[] {
  return [...run, ...Object.values(env ?? {})];
}

export function factsNeededBy(command: CommandTemplate): string[] {
  return templatesOf(command).flatMap(placeholdersIn).filter(isFact);
}

/** The arguments and environment of a program. Each value stays inside the one argument that names it. */
export function buildCommand(
  template: CommandTemplate,
  values: PlaceholderValues,
): { argv: string[]; env: Record<string, string> } {
  const { facts, vars = {}, params = [], files = [], outDir, configDir } = values;
  const known = new Map([...facts, ["out", outDir], ["config_dir", configDir]]);
  // Python buffers its output when that is a pipe, and most lab tools are Python.
  const env: Record<string, string> = { PYTHONUNBUFFERED: "1", MUSTER_OUT_DIR: outDir };
  for (const name of INHERITED) if (process.env[name] !== undefined) env[name] = process.env[name];
  for (const [name, value] of facts) env[`MUSTER_DEVICE_${variableSuffix(name)}`] = value;
  for (const [name, value] of Object.entries(vars)) {
    known.set(`vars.${name}`, value);
    // A command that is not the config's, as with `exec`, is a task's own, and gets only what `env` gives it.
    if (template.run) env[`MUSTER_VAR_${variableSuffix(name)}`] = value;
  }
  if (values.forward) {
    known.set("forward", `${values.forward}`);
    env.MUSTER_FORWARD = `${values.forward}`;
  }
  for (const [name, path] of files) {
    known.set(`files.${name}`, path);
    env[`MUSTER_FILE_${variableSuffix(name)}`] = path;
  }
  for (const [name, value] of params) {
    const arg = template.params?.[name]?.arg;
    if (arg === undefined || value) known.set(`params.${name}`, arg ?? String(value));
    env[`MUSTER_PARAM_${variableSuffix(name)}`] = String(value);
  }

  const complete = (text: string): boolean => placeholdersIn(text).every((name) => known.has(name));
  const fill = (text: string): string => fillIn(text, (name) => known.get(name) as string);
  for (const [name, text] of Object.entries(template.env ?? {})) if (complete(text)) env[name] = fill(text);
  const argv = (template.run ?? []).filter(complete).map(fill);
  if (argv[0]?.includes("/")) argv[0] = resolve(configDir, argv[0]);
  return { argv, env };
}
