import { readFileSync, writeFileSync } from "node:fs";
import { hostname } from "node:os";
import test from "ava";
import { z } from "zod";
import { loadConfig } from "../../../agent/config/load.ts";
import { agentConfig } from "../../../agent/config/schema.ts";
import { configFileWith } from "../devices/support.ts";

const load = (text) => loadConfig(configFileWith(text));
const docs = (name) => new URL(`../../../docs/${name}`, import.meta.url);

test("ids and serial numbers are read as people type them", async (t) => {
  for (const vendor of ["0403", "0x0403", '"0403"', "'0X0403'", "403", "0x403"]) {
    t.like(await load(`include: [{ vendor: ${vendor} }]`), { include: [{ vendor: "0403" }] });
  }
  t.like(await load("include: [{ vendor: 1E10, product: 0e00 }]"), { include: [{ vendor: "1e10", product: "0e00" }] });
  for (const serial of ["0001", "1e3", "0x10", "000683512345678901234567", "true", "1.10"]) {
    t.like(await load(`include: [{ serial: ${serial} }]`), { include: [{ serial }] });
  }
  t.like(
    await load(
      "uart: { baud: '9600', parity: Even }\nrules: [{ match: { usb_port: 2.10 }, split: yes, labels: { rev: 1.10 } }]",
    ),
    {
      uart: { baud: 9600, parity: "even" },
      rules: [{ match: { usb_port: "2.10" }, split: true, labels: { rev: "1.10" } }],
    },
  );
});

test("byte order marks, Windows line ends, anchors and emptied sections change nothing", async (t) => {
  const clean = "include:\n  - { vendor: 0403, serial: A }\n  - { vendor: 0403, serial: B }\n";
  for (const variant of [
    `\uFEFF${clean.replaceAll("\n", "\r\n")}`,
    `# lab\n${clean}`.replaceAll("\n", "\r"),
    Buffer.from(`\uFEFF${clean}`, "utf16le"),
    `%YAML 1.1\n---\n${clean}devices:\n#  - name: old\nuart:\n`,
    "include:\n  - &ftdi { vendor: 0403, serial: A }\n  - { <<: *ftdi, serial: B }\n",
  ]) {
    t.deepEqual((await load(variant)).include, (await load(clean)).include);
  }
  t.deepEqual(await load("# nothing yet\n"), await loadConfig(undefined));
});

test("an error gives the file, the line, the key and what was expected", async (t) => {
  const cases = {
    "rules:\n  - match:\n      vendor: 0403:6001":
      ':3: rules[0].match.vendor: expected up to four hexadecimal digits, such as 0403, found "0403:6001"',
    "\nincludes: []": ":2: includes: unknown key; expected one of include, exclude, uart, rules, devices",
    "rules:\n  - name: x": ":2: rules[0].match: expected keys with values, found nothing",
    "exclude:\n  - serial:": ":2: exclude[0].serial: expected text of 1 to 256 characters, found nothing",
    "exclude:\n  - {}": ":2: exclude[0]: expected at least one of vendor",
    "devices:\n  name: x": ":1: devices: expected a list",
    "- a": ":1: the top level: expected keys with values, found a list",
    "devices:\n  - name: x": ":2: devices[0]: expected exactly one of match, path, parts, driver",
    "devices:\n  - name: x\n    path: /dev/ttyUSB0":
      ":3: devices[0].path: expected the full path of a port whose name lasts",
    "include:\n  - usb_port: 1-2.1": ":2: include[0].usb_port: expected a socket as",
    "devices:\n  - { name: x, path: /a }\n  - { name: x, path: /b }":
      ":3: devices[1].name: expected a name that no other",
    "rules:\n  - match: { kind: acm }\n    labels:\n      pool: fast":
      ":4: rules[0].labels.pool: a host cannot choose its pool",
    "rules:\n  - match: { kind: acm }\n    labels: { __proto__: x }":
      ":3: rules[0].labels: must not have the key __proto__",
    "rules:\n  - match: { kind: acm }\n    name: a-{tty}": ":3: rules[0].name: expected a name, in which only {serial}",
    "uart:\n\tbaud: 9600": ":2: expected one valid YAML document. Tabs",
    "uart: {}\nuart: {}": ":2: expected one valid YAML document. Map keys must be unique",
    "uart: {}\n---\nrules: []": ":2: expected one valid YAML document. A second document",
  };
  for (const [text, expected] of Object.entries(cases)) {
    const file = configFileWith(text);
    const { message } = await t.throwsAsync(loadConfig(file), { name: "Problem" });
    t.is(message.slice(0, file.length + expected.length), file + expected);
  }
});

test("a config that is missing, too big, too deep or an alias bomb is refused as a problem", async (t) => {
  await t.throwsAsync(loadConfig("/no/such.yaml"), { name: "Problem", message: /Cannot read/ });
  const levels = Array.from({ length: 12 }, (_, n) => `a${n + 1}: &a${n + 1} [${Array(9).fill(`*a${n}`)}]`);
  for (const text of ["#".repeat(2 ** 20 + 1), `rules: ${"[".repeat(20_000)}`, ["a0: &a0 x", ...levels].join("\n")]) {
    await t.throwsAsync(load(text), { name: "Problem" });
  }
});

test("one file serves several hosts, each with its own devices", async (t) => {
  const { devices } = await load(`
devices:
  - { name: dut, path: /dev/ttyS1, hosts: [some-other-host] }
  - { name: dut, path: /dev/ttyS2, hosts: [${hostname().toUpperCase()}] }`);
  t.deepEqual(
    devices.map(({ path }) => path),
    ["/dev/ttyS2"],
  );
});

test("every config in the manual is valid", async (t) => {
  const pages = ["agent-config.md", "devices.md", "power.md", "terminal-servers.md"]
    .map((page) => readFileSync(docs(page), "utf8"))
    .join();
  const examples = [...pages.matchAll(/```yaml\n(.*?)```/gs)];
  t.true(examples.length > 0);
  for (const [, example] of examples) await t.notThrowsAsync(load(example));
});

test("the JSON Schema for editors is current (UPDATE_SCHEMA=1 rewrites it)", (t) => {
  const file = docs("agent-config.schema.json");
  const schema = JSON.parse(JSON.stringify(z.toJSONSchema(agentConfig, { io: "input", target: "draft-7" })));
  if (process.env.UPDATE_SCHEMA) writeFileSync(file, `${JSON.stringify(schema, null, 2)}\n`);
  t.deepEqual(JSON.parse(readFileSync(file, "utf8")), schema);
});
