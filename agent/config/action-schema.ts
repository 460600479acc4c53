import { z } from "zod";
import { inputName } from "../../schemas/entities/task.ts";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { messageOf } from "../../schemas/errors.ts";
import { boundedMap, identifier } from "../../schemas/fields.ts";
import { limits } from "../../schemas/limits.ts";
import { parseSelector, type Selector } from "../../schemas/selector.ts";
import { param } from "./params.ts";
import { errorInArgument, errorInVariable, type Inputs, NO_INPUTS, narrowedFor } from "./placeholder-checks.ts";
import { variableSuffix } from "./placeholders.ts";
import { flag, oneOf, scalar, section, textLike, timeSpan, truth, wholeNumber } from "./scalars.ts";

const MOST_ENTRIES = 1000;
const MOST_VALUES = 64;
/** Leaves room for a simulated board's built-in actions. */
const MOST_NAMES = limits.actionsPerDevice - 8;

const duration = timeSpan("90s or 5m", 1, "24d");

const on = z
  .string("expected a selector, such as board=esp32")
  .max(limits.selectorLength)
  .optional()
  .describe("A selector of the labels that this host gives its devices. The default is every device.")
  .transform((text = "", context): Selector => {
    try {
      const selector = parseSelector(text);
      if (selector.some(({ key }) => key === "pool")) context.addIssue("expected no pool, which a host is not told");
      return selector;
    } catch (error) {
      context.addIssue(messageOf(error));
      return [];
    }
  });

export const template = z
  .union([z.string(), z.number(), z.boolean()], 'expected text (put quotes around a placeholder, as in "{tty}")')
  .transform(String)
  .refine((text) => !text.includes("\0"), "expected text without a NUL character");

export const command = z
  .array(template, "expected a list of a program and its arguments, such as [make, test]; no shell splits a line")
  .min(1)
  .max(MOST_ENTRIES)
  .meta({ id: "command", description: "A program and its arguments. No shell reads them." });

const variableName = z.string().regex(/^(?!MUSTER_)[A-Za-z_]\w*$/, "expected a variable's name, not starting MUSTER_");
export const env = boundedMap(variableName, template, MOST_VALUES).nullish().describe("More environment variables.");

type Refuse = (path: PropertyKey[], message: string | undefined) => void;

export function refuser(context: z.RefinementCtx): Refuse {
  return (path, message) => {
    if (message) context.addIssue({ code: "custom", path, message });
  };
}

export function checkCommand(refuse: Refuse, key: string, words: string[] = [], inputs = NO_INPUTS): void {
  for (const index of words.keys()) refuse([key, index], errorInArgument(words, index, inputs));
}

export function checkEnv(refuse: Refuse, variables?: Record<string, string> | null, inputs = NO_INPUTS): void {
  for (const [key, value] of Object.entries(variables ?? {})) refuse(["env", key], errorInVariable(key, value, inputs));
}

const forward = scalar("a port from 1024 to 65535, or auto", (text) =>
  text.toLowerCase() === "auto" ? ("auto" as const) : wholeNumber(1024, 65_535).safeParse(text).data,
);

const usesSerial = scalar(
  "true, false or exclusive",
  (text) => (text.toLowerCase() === "exclusive" ? ("exclusive" as const) : truth.safeParse(text).data),
  { enum: [true, false, "exclusive"] },
);

const file = z.strictObject({ optional: flag.optional() }).nullable();

const action = z
  .strictObject({
    name: textLike("a name of letters, digits and . _ : / -", identifier),
    on,
    run: command.optional(),
    builtin: oneOf("serial", "exec", RESERVE)
      .optional()
      .describe("Send and expect on a port; run any command at all; or allow reservations, with their consoles."),
    keep_console: flag
      .optional()
      .describe("For `reserve`: whether the server stores its consoles. The default is true."),
    forward: forward.optional().describe("A loopback port that it listens on, for `muster forward`. It is {forward}."),
    share_forward: flag.optional().describe("Leave that port open to every user and program of the host."),
    reenumerates: flag.optional().describe("Whether its board may come back under new device files while it runs."),
    uses_serial: usesSerial.optional().describe("Whether consoles lend it the port. With exclusive, they close it."),
    uses_probe: flag.optional().describe("If false, it can run beside a debug server, or as one beside other runs."),
    params: boundedMap(inputName, param, MOST_VALUES).nullish(),
    files: boundedMap(inputName, file, limits.inputFiles).nullish(),
    env,
    timeout: duration.optional().describe("The longest that the action may run."),
    lab_fault_exit_codes: z
      .array(wholeNumber(1, 255), "expected a list of exit codes, such as [2, 74]")
      .max(255)
      .optional()
      .describe("The exit codes that mean a broken board or setup, and not a failed test. They are lab faults."),
    recovery: flag.optional().describe("It may also run on an absent, faulty or quarantined device."),
  })
  .transform((entry, context) => {
    const refuse = refuser(context);
    if (!entry.run === !entry.builtin) refuse([], "expected exactly one of run, builtin");
    const names = (["params", "files"] as const).flatMap((key) => {
      const keys = Object.keys(entry[key] ?? {});
      if (entry.builtin && keys.length > 0) refuse([key], "expected only beside `run`");
      if (new Set(keys.map(variableSuffix)).size < keys.length) {
        refuse([key], "expected names that differ in more than case, - and _");
      }
      return keys.map((name) => `${key}.${name}`);
    });
    if ((entry.name === RESERVE) !== (entry.builtin === RESERVE)) {
      refuse([], "expected `name: reserve` and `builtin: reserve` only together");
    }
    if (entry.keep_console !== undefined && entry.builtin !== RESERVE)
      refuse(["keep_console"], "expected only beside `builtin: reserve`");
    if (entry.forward && !entry.run) refuse(["forward"], "expected only beside `run`");
    if (entry.lab_fault_exit_codes && !entry.run && entry.builtin !== "exec")
      refuse(["lab_fault_exit_codes"], "expected only beside `run` or `builtin: exec`");
    if (entry.share_forward && !entry.forward) refuse(["share_forward"], "expected only beside `forward`");
    if (entry.forward) names.push("forward");
    const params = entry.params ?? {};
    const omissible = [
      ...Object.entries(params).flatMap(([name, { optional, arg }]) => (optional || arg ? `params.${name}` : [])),
      ...Object.entries(entry.files ?? {}).flatMap(([name, file]) => (file?.optional ? `files.${name}` : [])),
    ];
    const inputs: Inputs = { names, omissible, params };
    checkCommand(refuse, "run", entry.run, inputs);
    checkEnv(refuse, entry.env, inputs);
    if (entry.params) entry.params = narrowedFor([...(entry.run ?? []), ...Object.values(entry.env ?? {})], inputs);
    return entry;
  });

const hooks = z
  .strictObject({
    on,
    before: command.optional(),
    after: command.optional(),
    health: command.optional(),
    health_interval: duration.optional().describe("How often an idle device is checked. The default is 5m."),
    timeout: duration.optional().describe("The longest that each of these hooks may run. The default is 1m."),
    env,
  })
  .transform((entry, context) => {
    const refuse = refuser(context);
    if (!(entry.before || entry.after || entry.health)) refuse([], "expected at least one of before, after, health");
    if (entry.health_interval && !entry.health) refuse(["health_interval"], "expected only beside `health`");
    for (const key of ["before", "after", "health"] as const) checkCommand(refuse, key, entry[key]);
    checkEnv(refuse, entry.env);
    return entry;
  });

/** The keys of the agent's config that concern tasks. */
export const taskSections = {
  actions: section(action, MOST_ENTRIES)
    .refine(
      (entries) => new Set(entries.map(({ name }) => name)).size <= MOST_NAMES,
      `expected at most ${MOST_NAMES} different names`,
    )
    .describe("All that tasks may run on this host. Of two with one name that fit a device, the later wins."),
  hooks: section(hooks, MOST_ENTRIES).describe("Commands around every action. For each kind, the last that fits wins."),
  cache_mib: wholeNumber(0, 16 * 1024 * 1024)
    .optional()
    .describe("The room for cached input files. The default is 16384."),
};

export type DeclaredAction = z.output<typeof action>;
