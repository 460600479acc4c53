import { readFileSync } from "node:fs";
import test from "ava";
import { buildCommand } from "../../../agent/actions/build-command.ts";
import { checkInputs } from "../../../agent/actions/check-inputs.ts";
import { factsOf, requireFacts } from "../../../agent/actions/device-facts.ts";
import { loadConfig } from "../../../agent/config/load.ts";
import { signatureOf } from "../../../agent/config/signatures.ts";
import { fileWith } from "../../support/real-host.ts";

const load = (text) => loadConfig(fileWith(text));
const actionWith = async (fields) => (await load(`actions:\n  - { name: a, ${fields} }`)).actions[0];

async function reader(spec) {
  const action = await actionWith(`run: [tool], params: { p: ${spec} }`);
  return (p) => checkInputs({ action: "a", params: { p }, files: {} }, action).get("p");
}

test("typed parameters take text as well as JSON, and nothing ambiguous", async (t) => {
  const integer = await reader("{ type: integer, max: 65536, default: 7 }");
  t.deepEqual(["3", 3, "0x10", "010", undefined, null].map(integer), [3, 3, 16, 10, 7, 7]);
  for (const bad of ["-1", "1.5", "1e3", "", "65537", true, [1]])
    t.throws(() => integer(bad), { message: /p must be/ });
  const flag = await reader("{ type: flag }");
  t.deepEqual(["true", true, "false", "0", undefined].map(flag), [true, true, false, false, false]);
  t.throws(() => flag("maybe"));
  const choice = await reader("{ type: choice, choices: [9600, fast] }");
  t.is(choice(9600), "9600");
  t.throws(() => choice("slow"), { message: "The parameter p must be one of 9600, fast." });
  t.throws(() => choice(undefined), { message: "a needs the parameter p: one of 9600, fast." });
});

test("text cannot become an option, or a path outside the folder, whatever its pattern allows", async (t) => {
  const text = await reader('{ type: text, pattern: "[^#]*" }');
  const good = ["smoke", "tests/boot.py::test_a", "v1..2", "two words.", "a-b", "a=b", "größe", "$(x); y"];
  t.deepEqual(good.map(text), good);
  const options = ["-rf", " --all", "@args", "+x"];
  const paths = [
    "/etc/x",
    "~/x",
    "..",
    "../x",
    "a/../../x",
    "a/..",
    ".",
    "..\\x",
    "log=/x",
    "file:///x",
    "a,../x",
    "a /x",
  ];
  for (const bad of [...options, ...paths, "", "a\nb", "a\0", "#", "x".repeat(1025), { a: 1 }]) {
    t.throws(() => text(bad), { name: "Failure" }, JSON.stringify(bad));
  }
});

test("unknown and missing parameters and files are named", async (t) => {
  const action = await actionWith("run: [tool], files: { image: , map: { optional: true } }");
  const check = (params, files) => () => checkInputs({ action: "a", params, files }, signatureOf(action));
  t.notThrows(check({}, { image: {} }));
  t.throws(check({ constructor: 1 }, { image: {} }), { message: 'a has no parameter "constructor". It takes: none.' });
  t.throws(check({}, { imgae: {} }), { message: 'a has no file "imgae". It takes: image, map.' });
  t.throws(check({}, {}), { message: /needs the file image/ });
});

test("each part of a board has its own facts, and other braces are left alone", async (t) => {
  const usb = (rawSerial, busPath) => ({ rawSerial, busPath });
  const facts = factsOf([
    { name: "probe", usb: usb("P1", "1-4"), ports: [{ name: "probe.if2", path: "/dev/ttyACM0" }] },
    { name: "console", usb: usb("C1", "3-1.2"), ports: [{ name: "console.if0", path: "/dev/ttyUSB3" }] },
  ]);
  t.false(facts.has("serial"));
  // biome-ignore lint/suspicious/noTemplateCurlyInString: a shell's variable
  const plain = ["${HOME}", "{ print $1 }", "{}"];
  const words = [
    "tool",
    "{probe.serial}",
    "{tty}",
    "{probe.hub}/{probe.hub_port}",
    "{console.hub}",
    "{{tty}}",
    ...plain,
  ];
  const { argv, env } = buildCommand(await actionWith(`run: ${JSON.stringify(words)}`), { facts });
  t.deepEqual(argv, ["tool", "P1", "/dev/ttyUSB3", "1/4", "3-1", "{tty}", ...plain]);
  t.like(env, { MUSTER_DEVICE_PROBE_TTY: "/dev/ttyACM0", MUSTER_DEVICE_CONSOLE_SERIAL: "C1" });
});

test("a mistake in an action gives its line, its key and what was expected", async (t) => {
  const mistakes = {
    "run: make test": /:2: actions\[0\]\.run: expected a list of a program/,
    "run: [tool, {tty}]": /run\[1\]: .*put quotes around/,
    'run: [tool, "{ttty}"]': /run\[1\]: \{ttty\} is unknown/,
    'run: [tool, "{params.serial}"]': /\{params.serial\} is unknown/,
    'run: ["{params.p}"], params: { p: { type: text } }': /run\[0\]: expected the name or path of a program/,
    'run: [/bin/bash, -ec, "echo {params.p}"], params: { p: { type: text } }': /shell would run \{params.p\} as code/,
    "run: [tool], builtin: exec": /exactly one of run, builtin/,
    "builtin: serial, params: { p: { type: text } }": /params: expected only beside `run`/,
    "run: [tool], timeout: 30": /timeout: expected a time with its unit/,
    "run: [tool], on: pool=ci": /on: expected no pool/,
    'run: [tool], on: "a=(b"': /on: The selector cannot be read/,
    "run: [tool], params: { p: { type: integer, default: many } }": /default: expected a whole number/,
    "run: [tool], params: { p: { type: choice } }": /expected the list of choices/,
    "run: [tool], params: { p: { type: text, max: 3 } }": /max: expected only with `type: integer`/,
    "run: [tool], params: { a-b: { type: text }, A_b: { type: text } }": /names that differ/,
    "run: [tool], env: { MUSTER_DEVICE_TTY: x }": /not starting MUSTER_/,
  };
  for (const [fields, message] of Object.entries(mistakes))
    await t.throwsAsync(actionWith(fields), { message }, fields);
  await t.throwsAsync(load('hooks: [{ after: [tool, "{params.p}"] }]'), { message: /hooks\[0\]\.after\[1\]/ });
});

test("an `on` that was left blank is refused, rather than taken for every device", async (t) => {
  await t.throwsAsync(load("actions:\n  - name: a\n    on:\n    builtin: exec"), { message: /expected a selector/ });
});

test("every config in the manual's page on actions is valid", async (t) => {
  const page = readFileSync(new URL("../../../docs/actions.md", import.meta.url), "utf8");
  const examples = [...page.matchAll(/```yaml\n(.*?)```/gs)];
  t.true(examples.length > 0);
  for (const [, example] of examples) await t.notThrowsAsync(load(example));
});

const withText = (run, spec = "{ type: text }", more = "") =>
  actionWith(`run: ${JSON.stringify(run)}, params: { p: ${spec}, o: { type: flag, arg: x } }${more}`);
const given = (action, p) => checkInputs({ action: "a", params: { p }, files: {} }, action).get("p");
const P = "{params.p}";

test("free text is refused wherever one word of it would be code", async (t) => {
  const commands = [
    ["python3", "-c", `print('${P}')`],
    ["python3", "-c", P],
    ["python3.11", "-W", "ignore", P],
    ["python3", "-m", P],
    ["node", "-p", P],
    ["node", `--eval=${P}`],
    ["perl", `-e${P}`],
    ["perl", "-lane", P],
    ["awk", "-F", ":", P],
    ["awk", `{ print ${P} }`],
    ["sed", `s/a/${P}/`],
    ["gdb", "-ex", P],
    ["openocd", "-c", `program ${P}`],
    ["adb", "-s", "{serial}", "shell", P],
    ["ssh", "-i", "key.pem", "lab", P],
    ["ssh", "-o", `ProxyCommand=${P}`, "lab", "true"],
    ["env", "A=1", P],
    ["env", `LD_PRELOAD=${P}`, "tool"],
    ["sudo", "-u", "lab", "timeout", "5", P],
    ["timeout", "5", "/usr/bin/env", "python3", "-c", P],
    ["sh", "-c", "--", P],
    ["env", "{params.o}", P],
    ["never-heard-of", "--do", `say(${P})`],
    ["never-heard-of", "--eval", `x=${P}`],
  ];
  for (const command of commands) {
    for (const spec of ["{ type: text }", '{ type: text, pattern: ".{1,9}" }']) {
      await t.throwsAsync(withText(command, spec), { message: /could run as code.*MUSTER_PARAM_P/ }, `${command}`);
    }
    for (const spec of ['{ type: text, pattern: "[a-z.]+" }', "{ type: choice, choices: [a] }", "{ type: integer }"]) {
      await t.notThrowsAsync(withText(command, spec), `${command}`);
    }
  }
  for (const env of [`BASH_ENV: "${P}"`, `NODE_OPTIONS: "${P}"`, `GIT_SSH_COMMAND: "${P}"`, `A: "f(${P})"`]) {
    await t.throwsAsync(withText(["tool"], undefined, `, env: { ${env} }`), { message: /could run as code/ }, env);
  }
});

test("ordinary places take one word of free text, and no more", async (t) => {
  const commands = [
    ["tool", `--name=${P}`],
    ["./test.sh", P],
    ["pytest", "-k", P],
    ["python3", "-u", "test.py", P],
    ["python3", "-m", "pytest", `tests/${P}.py`],
    ["python3", "-c", "import sys; print(sys.argv[1])", P],
    ["sh", "-c", 'echo "$1"', "sh", P],
    ["awk", "-v", `name=${P}`, "{ print name }"],
    ["env", `NAME=${P}`, "tool"],
    ["timeout", "5", "tool", `{out}/${P}`],
    ["ssh", "lab", "./test", P],
    ["sudo", "-n", "tool", "--serial", "{serial}", P],
    ["adb", "-s", "{serial}", "shell", "pm", "clear", P],
  ];
  const actions = await Promise.all(commands.map((command) => withText(command)));
  actions.push(await withText(["tool"], undefined, `, env: { OPTS: "-k ${P}" }`));
  const words = ["smoke", "tests/boot.py::test_a", "v1.2+3", "a@b", "f4:12:fa", "größe"];
  for (const action of actions) {
    for (const word of words) t.is(given(action, word), word);
    for (const character of " !\"#$%&'()*,;<=>?[\\]^`{|}~\u00a0\u2019") {
      t.throws(() => given(action, `a${character}b`), { message: /may hold only letters/ }, character);
    }
  }
});

test("more than a word takes a pattern that lists its characters, a variable, or the default", async (t) => {
  const filter = "boot and not slow";
  const takes = async (spec, run = ["pytest", "-k", P]) => given(await withText(run, spec), filter);
  t.is(await takes(String.raw`{ type: text, pattern: '[\w .]+(\.py)?' }`), filter);
  t.is(await takes("{ type: text }", ["./test.sh"]), filter);
  t.is(await takes(`{ type: text, default: ${filter} }`), filter);
  for (const wildcard of [".*", "[^;]+", String.raw`[\s\S]+`, String.raw`\D+`, "[a-z]+.+"]) {
    await t.throwsAsync(takes(`{ type: text, pattern: '${wildcard}' }`), { name: "Failure" }, wildcard);
  }
});

test("a serial number is one word, and never the command", async (t) => {
  await t.throwsAsync(withText(["ssh", "lab", "{serial}"]), { message: /firmware chooses/ });
  await t.notThrowsAsync(withText(["openocd", "-c", "adapter serial {serial}"]));
  const check = (serial) => () => requireFacts(new Map([["serial", serial]]), ["serial"], "board");
  t.notThrows(check("F4:12:FA-0.1"));
  for (const serial of ["A reboot", "A;b", "A'b", "-A"]) t.throws(check(serial), { message: /could be misread/ });
});
