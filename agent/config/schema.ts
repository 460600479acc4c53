import { z } from "zod";
import { boundedMap, labelKey, labelValue, name, printable } from "../../schemas/fields.ts";
import { limits } from "../../schemas/limits.ts";
import type { SerialSettings } from "../../schemas/protocol/stream.ts";
import { taskSections } from "./action-schema.ts";
import { fillInVars, missingVar, parseTcpAddress, type Vars } from "./device-values.ts";
import { placeholdersIn, varOf } from "./placeholders.ts";
import { parsePortUrl } from "./port-url.ts";
import { type Power, power, powerTemplates } from "./power-schema.ts";
import { flag, oneOf, scalar, section, textLike, timeSpan, usbId, wholeNumber } from "./scalars.ts";

export const configLimits = {
  bytes: 1024 * 1024,
  entries: 1000,
  labels: 32,
  parts: 8,
  portNames: 64,
  vars: 64,
  services: 32,
} as const;

export const usbKinds = [
  "serial",
  "acm",
  "probe",
  "dfu",
  "adb",
  "fastboot",
  "bootrom",
  "hub",
  "builtin",
  "other",
] as const;

export type UsbKind = (typeof usbKinds)[number];

export const DEFAULT_UART: SerialSettings = {
  baud: 115_200,
  data_bits: 8,
  parity: "none",
  stop_bits: 1,
  flow_control: "none",
};

export const PLACEHOLDER = /\{([^{}]*)\}/g;
const placeholders = ["serial", "usb_port", "vendor", "product", "port", "host"];

const text = textLike("text of 1 to 256 characters", printable(1, 256));
const deviceName = textLike(`a name of 1 to ${limits.nameLength} characters`, name);
const partName = z.string().regex(/^[a-z][a-z0-9_]{0,31}$/, "expected a name of lower-case letters, digits and _");
const portId = textLike("a port as `muster agent scan` shows it, such as if0", z.string().regex(/^if\d+(p\d+)?$/));

const usbPort = textLike(
  "a socket as `muster agent scan` shows it, such as 0000:00:14.0-2.1, or only its port numbers, such as 2.1 " +
    "(a form like 1-2.1 starts with a bus number, which can change at a reboot)",
  printable(1, 128).regex(/^(?!\d+-)(.+-(ss)?)?\d+(\.\d+)*$/),
);

const path = textLike(
  "the full path of a port whose name lasts, such as /dev/ttyAMA0 or COM3 (ttyUSB and ttyACM numbers pass from " +
    "board to board, so for those use `match`, as `muster agent scan` shows), or rfc2217://HOST:PORT or socket://HOST:PORT",
  printable(1, 512).refine((text) => /^(?!\/dev\/tty(USB|ACM)\d+$)(\/|\\\\|COM\d+$)/i.test(text) || parsePortUrl(text)),
);

const match = z
  .strictObject({
    vendor: usbId.optional().describe("The USB vendor id, in hexadecimal."),
    product: usbId.optional().describe("The USB product id, in hexadecimal."),
    serial: text.optional().describe("The serial number, exactly."),
    usb_port: usbPort.optional().describe("The physical socket."),
    kind: oneOf(...usbKinds).optional(),
  })
  .refine(
    (fields) => Object.keys(fields).length > 0,
    "expected at least one of vendor, product, serial, usb_port, kind",
  )
  .meta({ id: "match", description: "Picks USB devices. Every key given must fit." });

const uart = z
  .strictObject({
    baud: wholeNumber(50, 50_000_000).optional(),
    data_bits: oneOf(5, 6, 7, 8).optional(),
    parity: oneOf("none", "even", "odd").optional(),
    stop_bits: oneOf(1, 2).optional(),
    flow_control: oneOf("none", "rtscts", "xonxoff").optional(),
    dtr: flag.optional().describe("The level at which DTR rests while the port is open. The default is true."),
    rts: flag.optional().describe("The level at which RTS rests while the port is open. The default is true."),
    char_delay: timeSpan("5ms", 0, "1s").optional().describe("A pause after each byte sent, for a slow reader."),
    open_wait: timeSpan("2s", 0, "1m")
      .optional()
      .describe("How long input is held after the port opens. By default a USB port waits for output, up to 2s."),
  })
  .meta({ id: "uart", description: "Serial settings. The default is 115200 baud, 8N1, with no flow control." });

const labels = boundedMap(
  labelKey.refine(
    (key) => key !== "pool",
    "a host cannot choose its pool; an operator sets it, with `muster devices label` or on a token",
  ),
  textLike(`text of at most ${limits.labelValueLength} characters`, labelValue),
  configLimits.labels,
).meta({ id: "labels", description: "Labels for selectors." });

const vars = boundedMap(
  partName,
  z
    .union([z.string(), z.number(), z.boolean()], "expected text")
    .transform(String)
    .refine((value) => value.length <= 4096 && !value.includes("\0"), "expected at most 4096 characters, and no NUL"),
  configLimits.vars,
).meta({ id: "vars", description: "Values for {vars.NAME} and MUSTER_VAR_NAME. They stay on this host." });

const AN_ADDRESS = 'HOST:PORT, such as "{vars.ip}:22" or "[fd00::7]:22", with no placeholders but {vars.NAME}';

const services = boundedMap(
  z.string().regex(/^[a-z][a-z0-9_-]{0,31}$/, "expected a name of lower-case letters, digits, - and _"),
  scalar(AN_ADDRESS, (template) => {
    const names = placeholdersIn(template);
    return (names.length > 0 ? names.every(varOf) : parseTcpAddress(template)) ? template : undefined;
  }),
  configLimits.services,
).meta({ id: "services", description: "TCP addresses that the holder of a reservation may reach through this host." });

/** What both a rule and a declared device can say about a device. */
const traits = {
  labels: labels.nullish(),
  uart: uart.nullish(),
  vars: vars.nullish(),
  services: services.nullish(),
  power: power.nullish(),
};

/** A declared device has all its vars in one entry, so what uses them is checked at once. */
function checkVars(
  entry: { vars?: Vars | null | undefined; services?: Vars | null | undefined; power?: Power | null | undefined },
  context: z.RefinementCtx,
): void {
  const given = entry.vars ?? {};
  const unset = entry.power && missingVar(powerTemplates(entry.power), given);
  if (unset)
    context.addIssue({ code: "custom", path: ["power"], message: `expected ${unset} among the device's vars` });
  for (const [service, template] of Object.entries(entry.services ?? {})) {
    const missing = missingVar([template], given);
    if (!missing && parseTcpAddress(fillInVars(template, given))) continue;
    const message = missing ? `expected ${missing} among the device's vars` : "expected its vars to make HOST:PORT";
    context.addIssue({ code: "custom", path: ["services", service], message });
  }
}

const rule = z.strictObject({
  match,
  name: scalar(`a name, in which only ${placeholders.map((key) => `{${key}}`).join(", ")} are filled in`, (template) =>
    name.safeParse(template).success &&
    [...template.matchAll(PLACEHOLDER)].every(([, key]) => placeholders.includes(key as string))
      ? template
      : undefined,
  ).optional(),
  ...traits,
  ports: boundedMap(partName, portId, configLimits.portNames).optional().describe("Names for ports: console: if1."),
  split: flag.optional().describe("Make each serial port a device of its own."),
  identity: oneOf("port").optional().describe("Tie these devices to their sockets: their serial numbers repeat."),
});

const source = {
  match: match.optional(),
  path: path.optional().describe("A serial port with a fixed name, or on a terminal server."),
  port: portId.optional().describe("With `match`: take only this port of the adapter."),
  optional: flag.optional().describe("The device is usable while this is missing, as when it is powered off."),
};

/** Checks that an entry says in exactly one way where its hardware is. */
function oneSource(...keys: string[]): (entry: Record<string, unknown>, context: z.RefinementCtx) => void {
  return (entry, context) => {
    if (keys.filter((key) => entry[key] !== undefined).length !== 1) {
      context.addIssue(`expected exactly one of ${keys.join(", ")}`);
    }
    if (entry.port !== undefined && entry.match === undefined) {
      context.addIssue({ code: "custom", path: ["port"], message: "expected only beside `match`" });
    }
  };
}

const part = z
  .strictObject({
    ...source,
    shared: flag.optional().describe("Other devices have this part too, as with one relay board for many."),
    uart: uart.nullish(),
  })
  .superRefine(oneSource("match", "path"));

const device = z
  .strictObject({
    name: deviceName.describe("The device's id follows this name, unless `ref` is given."),
    ref: deviceName.optional().describe("The name that the device first had. It keeps the id through a renaming."),
    hosts: z.array(text).min(1).optional().describe("The hostnames that have this device. The default is all."),
    ...traits,
    ...source,
    driver: oneOf("simulated", "none").optional().describe("A board inside the agent, or a device with no port."),
    parts: boundedMap(partName, part, configLimits.parts)
      .refine((parts) => Object.keys(parts).length > 0, "expected at least one part")
      .optional()
      .describe("The pieces of a board that is leased as one."),
  })
  .superRefine(oneSource("match", "path", "parts", "driver"))
  .superRefine(checkVars, { when: ({ issues }) => issues.length === 0 });

const grants = z.array(textLike("a path", printable(1, 512))).max(configLimits.entries);

const sandbox = z.strictObject({
  read: grants.optional().describe("More paths to read and run. They may start at ~, or at the config's folder."),
  write: grants.optional().describe("More paths to write as well. All tasks on this host share them."),
  unix_sockets: flag.optional().describe("Allow connections to any Unix socket that the agent's user can reach."),
});

export const agentConfig = z
  .strictObject({
    include: section(match, configLimits.entries).describe("USB devices to enroll beside the default kinds."),
    exclude: section(match, configLimits.entries).describe("USB devices to leave alone. This outranks `include`."),
    uart: uart.nullish(),
    rules: section(rule, configLimits.entries).describe("Settings for discovered devices. Later rules win."),
    devices: section(device, configLimits.entries).describe("Devices that are in the fleet, attached or not."),
    ...taskSections,
    isolation: oneOf("landlock", "none").optional().describe("With none, programs can read all that the agent can."),
    sandbox: sandbox.nullish().describe("What programs get beside their folder, their device and the system's tools."),
    shared_daemons: section(
      textLike("a program's name, and any words of its arguments", printable(1, 256)),
      64,
    ).describe(
      "Daemons that may outlive the task that started them: each a program's name, and any words of its arguments.",
    ),
    remote_upgrade: flag
      .optional()
      .describe("Let `muster hosts upgrade` replace this agent. The server then chooses code that runs here as root."),
    share_adb: flag.optional().describe("Whether adb's server is such a daemon. The default is true."),
  })
  .meta({ title: "Muster agent config" });

export type AgentConfig = z.output<typeof agentConfig>;
export type Match = z.output<typeof match>;
export type Uart = z.output<typeof uart>;
export type Rule = z.output<typeof rule>;
export type DeclaredPart = z.output<typeof part>;
export type DeclaredDevice = z.output<typeof device>;
