import { z } from "zod";
import { boundedMap } from "../../schemas/fields.ts";
import { asPattern } from "../../schemas/inputs.ts";
import { checkCommand, checkEnv, command, env, refuser, template } from "./action-schema.ts";
import { errorInTemplate, placeholdersIn, varOf } from "./placeholders.ts";
import { oneOf, scalar, timeSpan } from "./scalars.ts";

const MOST_HEADERS = 16;

const withVars = template.refine(
  (text) => placeholdersIn(text).every(varOf),
  "expected no placeholders but {vars.NAME}",
);
const url = withVars.refine((text) => /^https?:\/\/\S+$/.test(text), "expected a URL that starts http:// or https://");
const method = z.enum(["GET", "POST", "PUT", "PATCH", "DELETE"], "expected one of GET, POST, PUT, PATCH, DELETE");

const request = z
  .preprocess(
    (input) => (typeof input === "string" ? { url: input } : input),
    z.strictObject({ url, method: method.optional(), body: withVars.optional() }),
  )
  .meta({ id: "request", description: "A URL, or its keys. The method is GET, or with a body POST." });

const http = z
  .strictObject({
    on: request,
    off: request,
    status: request.optional(),
    method: method.optional().describe("For `on` and `off`, unless they give their own."),
    headers: boundedMap(z.string().regex(/^[\w-]+$/, "expected a header's name"), withVars, MOST_HEADERS).optional(),
    username: withVars.optional().describe("For Basic or Digest authentication, whichever the switch asks for."),
    password: withVars.optional(),
  })
  .refine(({ username, password }) => password === undefined || username !== undefined, "expected a username too");

const run = z
  .strictObject({ on: command, off: command, status: command.optional(), env })
  .transform((entry, context) => {
    const refuse = refuser(context);
    for (const key of ["on", "off", "status"] as const) checkCommand(refuse, key, entry[key]);
    checkEnv(refuse, entry.env);
    return entry;
  });

const hubSetting = template.refine((text) => !errorInTemplate(text, []), "expected a placeholder such as {probe.hub}");

const uhubctl = z.union(
  [
    oneOf("true")
      .meta({ enum: [true] })
      .transform(() => ({ location: "{hub}", port: "{hub_port}" })),
    z.strictObject({ location: hubSetting, port: hubSetting }),
  ],
  "expected true, or a location and a port",
);

const pattern = scalar("a regular expression", asPattern);

export const power = z
  .strictObject({
    http: http.optional(),
    run: run.optional(),
    uhubctl: uhubctl.optional().describe("The USB hub's port that the device is on, or another."),
    on_pattern: pattern.optional().describe("What `status` says when the power is on."),
    off_pattern: pattern.optional().describe("What it says when the power is off. The default is anything else."),
    off_time: timeSpan("5s", 0, "5m").optional().describe("How long a cycle stays off. The default is 2s."),
    boot_time: timeSpan("90s", 0, "1h").optional().describe("How long health checks wait after on. The default is 1m."),
    timeout: timeSpan("10s", 1, "10m").optional().describe("The longest that a step may take. The default is 30s."),
  })
  .superRefine(
    ({ http, run, uhubctl, on_pattern, off_pattern }, context) => {
      const refuse = refuser(context);
      if ([http, run, uhubctl].filter(Boolean).length !== 1) refuse([], "expected exactly one of http, run, uhubctl");
      if (http?.status && !on_pattern) refuse([], "expected `on_pattern`, to read the answer to `status`");
      if (on_pattern && !(http ?? run)?.status) refuse(["on_pattern"], "expected only with a `status`");
      if (off_pattern && !on_pattern) refuse(["off_pattern"], "expected only beside `on_pattern`");
    },
    { when: ({ issues }) => issues.length === 0 },
  )
  .meta({ id: "power", description: "How to switch the device on and off." });

export type Power = z.output<typeof power>;
export type HttpPower = z.output<typeof http>;
export type PowerCommands = z.output<typeof run>;

/** The programs that switch a device, if programs do. */
export function commandsOf({ run, uhubctl }: Power): PowerCommands | undefined {
  if (!uhubctl) return run;
  const status = ["uhubctl", "--location", uhubctl.location, "--ports", uhubctl.port];
  return { status, on: [...status, "--action", "on"], off: [...status, "--action", "off"] };
}

/** Every text in which vars are filled in. */
export function powerTemplates(power: Power): string[] {
  const textsIn = (value: unknown): string[] =>
    typeof value === "string" ? [value] : Object.values(value ?? {}).flatMap(textsIn);
  return textsIn(power.http ?? commandsOf(power));
}
