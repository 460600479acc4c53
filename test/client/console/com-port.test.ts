import { Duplex } from "node:stream";
import { setImmediate as turn } from "node:timers/promises";
import test from "ava";
import fc from "fast-check";
import { ComPort } from "../../../client/console/rfc2217/com-port.ts";
import { encode, IAC, TelnetParser } from "../../../client/console/rfc2217/telnet.ts";
import { consoleCommand } from "../../../schemas/protocol/stream.ts";
import { until } from "../../support/process.ts";

const RUNS = { seed: 2217, numRuns: 400 };
const [COM_PORT, REPLY, NOTIFY_MODEM_STATE] = [44, 100, 107];
const SETTINGS = { baud: 115_200, data_bits: 8, parity: "none", stop_bits: 1, flow_control: "none" };
const LINES = { break: false, dtr: true, rts: true };

/** A port between a client and a console, which refuses what a real one would and notes the lines at each byte. */
function connected({ reading = true } = {}) {
  const board = { settings: SETTINGS, lines: LINES, input: [] };
  const [told, faults] = [[], []];
  const parser = new TelnetParser();
  const tcp = new Duplex({
    read() {},
    write(chunk, _, done) {
      told.push(...parser.parse(chunk));
      if (reading) done();
      else tcp.once("read-on", done);
    },
  });
  const serial = new Duplex({
    read() {},
    write(chunk, _, done) {
      board.input.push(...[...chunk].map((value) => [value, board.settings, board.lines]));
      done();
    },
  });
  async function carryOut(command) {
    const { settings, steps = [] } = consoleCommand.parse(command);
    board.settings = { ...board.settings, ...settings };
    for (const { hold_ms: _, ...step } of steps) board.lines = { ...board.lines, ...step };
    return { settings: board.settings, lines: board.lines };
  }
  Object.assign(serial, {
    status: () => carryOut({ type: "status" }),
    configure: (settings) => carryOut({ type: "configure", settings }),
    setLines: (...steps) => carryOut({ type: "lines", steps }),
  });
  const port = new ComPort(tcp, serial, (fault) => faults.push(fault));
  function readOn() {
    reading = true;
    tcp.emit("read-on");
  }
  return { tcp, serial, port, board, told, faults, readOn };
}

/** What RFC 2217 asks of a port: its replies, and the state in which each byte of data finds it. */
function model(events) {
  let [settings, lines] = [SETTINGS, LINES];
  const [input, replies] = [[], []];
  function choose(key, codes, code) {
    if (code in codes) settings = { ...settings, [key]: codes[code] };
    return [Number(Object.keys(codes).find((each) => codes[each] === settings[key]))];
  }
  function control(code, value) {
    const line = { 4: "break", 7: "dtr", 10: "rts" };
    if (line[code]) return [code + (lines[line[code]] ? 1 : 2)];
    const changed = line[code - 1] ?? line[code - 2];
    if (changed) lines = { ...lines, [changed]: code - 1 in line };
    if (changed) return [...value];
    const flow = code < 4 ? { 1: "none", 2: "xonxoff", 3: "rtscts" } : { 14: "none", 15: "xonxoff", 16: "rtscts" };
    return choose("flow_control", flow, code);
  }
  function answer(command, value) {
    const code = value[0] ?? 0;
    if (command === 0 && value.length === 0) return [...Buffer.from("Muster")];
    if (command === 1 && value.length === 4) {
      const baud = value.readUInt32BE();
      if (baud >= 50 && baud <= 50_000_000) settings = { ...settings, baud };
      return [24, 16, 8, 0].map((shift) => (settings.baud >>> shift) & 255);
    }
    if (command === 2) return choose("data_bits", { 5: 5, 6: 6, 7: 7, 8: 8 }, code);
    if (command === 3) return choose("parity", { 1: "none", 2: "odd", 3: "even" }, code);
    if (command === 4) return choose("stop_bits", { 1: 1, 2: 2 }, code);
    if (command === 5) return control(code, value);
    return command >= 10 && command <= 12 ? [...value] : undefined;
  }
  for (const { data, body } of events) {
    if (data) input.push(...[...data].map((value) => [value, settings, lines]));
    const reply = body?.[0] === COM_PORT && answer(body[1], body.subarray(2));
    if (reply) replies.push([COM_PORT, body[1] + REPLY, ...reply]);
  }
  return { board: { settings, lines, input }, replies };
}

const byte = fc.oneof(fc.nat(20), fc.nat(255), fc.constant(IAC), fc.integer({ min: 240, max: 255 }));
const bytes = (maxLength) => fc.array(byte, { maxLength }).map((all) => Buffer.from(all));
const commandOf = (command, value) => ({ type: "subnegotiation", body: Buffer.from([COM_PORT, command, ...value]) });
const event = fc.oneof(
  bytes(8).map((data) => ({ type: "data", data })),
  fc
    .tuple(fc.integer({ min: 251, max: 254 }), fc.oneof(fc.constantFrom(0, 3, COM_PORT), byte))
    .map(([verb, option]) => ({ type: "option", verb, option })),
  fc.tuple(fc.nat(13), bytes(5)).map((parts) => commandOf(...parts)),
  fc.tuple(fc.integer({ min: 2, max: 5 }), fc.nat(20)).map(([command, code]) => commandOf(command, [code])),
  fc.nat(20).map((code) => commandOf(5, [code])),
  fc.tuple(fc.nat(3), byte, byte, byte).map((baud) => commandOf(1, baud)),
);
/** Commands, valid or not, with raw bytes between them that may break their framing. */
const piece = fc.oneof({ arbitrary: event.map(encode), weight: 8 }, { arbitrary: bytes(4), weight: 1 });

test("whatever a client sends, its bytes and commands reach the board in order, and each reply is true", async (t) => {
  const property = fc.asyncProperty(
    fc.array(piece, { maxLength: 40, size: "max" }),
    bytes(20),
    async (sent, output) => {
      const { tcp, serial, port, board, told, faults } = connected();
      for (const chunk of sent) {
        tcp.push(chunk);
        await turn();
      }
      tcp.push(encode(commandOf(9, [])));
      serial.push(output);
      await turn();
      port.finish();
      await turn();

      const events = new TelnetParser().parse(Buffer.concat([...sent, encode(commandOf(9, []))]));
      const expected = model(events);
      const replies = told.filter(({ body }) => body && body[1] !== NOTIFY_MODEM_STATE).map(({ body }) => [...body]);
      t.deepEqual(board, expected.board);
      t.deepEqual(replies, expected.replies);
      t.true(faults.every((fault) => fault.includes("baud")));
      const resumed = events.findLast(({ body }) => body?.[0] === COM_PORT && [8, 9].includes(body[1]))?.body[1] !== 8;
      if (resumed) t.deepEqual(Buffer.concat(told.flatMap(({ data }) => data ?? [])), output);
    },
  );
  await fc.assert(property, RUNS);
});

test("a client that answers every option in kind is not answered for ever", async (t) => {
  const mirror = { 251: 253, 252: 254, 253: 251, 254: 252 };
  const property = fc.asyncProperty(fc.array(event), async (events) => {
    const { tcp, port, told } = connected();
    let saying = events.filter(({ type }) => type === "option").slice(0, 1);
    for (let round = 0; round < 4; round++) {
      tcp.push(Buffer.concat(saying.map(encode)));
      await turn();
      saying = told.splice(0).flatMap((each) => (each.type === "option" ? { ...each, verb: mirror[each.verb] } : []));
    }
    port.finish();
    t.deepEqual(saying, []);
  });
  await fc.assert(property, { ...RUNS, numRuns: 100 });
});

test("a client that never reads its replies is itself no longer read, until it does", async (t) => {
  const { tcp, port, readOn } = connected({ reading: false });
  const flood = Buffer.concat(Array(250).fill(encode(commandOf(10, Buffer.alloc(250)))));
  for (let chunk = 0; chunk < 64; chunk++) {
    tcp.push(flood);
    await turn();
  }
  t.true(tcp.writableLength < 20 * flood.length, `${tcp.writableLength} bytes are held`);
  readOn();
  await turn();
  t.is(tcp.readableLength, 0);
  port.finish();
});

test("while the console opens, a setting is answered early and a purge is not, and a refusal is loud", async (t) => {
  const { tcp, serial, told } = connected();
  let refuse;
  const answer = new Promise((_, reject) => (refuse = reject));
  Object.assign(serial, { configure: () => answer, status: () => answer });
  const failed = new Promise((resolve) => serial.once("error", resolve));
  const replies = () => told.flatMap(({ body }) => (body ? [[...body]] : []));
  tcp.push(Buffer.concat([commandOf(12, [1]), commandOf(2, [5])].map(encode)));
  await until(() => replies().length > 0);
  refuse(new Error("The port refused the settings."));
  t.regex((await failed).message, /dropped, since its data_bits was refused\. The port refused/);
  t.deepEqual(replies(), [[COM_PORT, 2 + REPLY, 5]]);
});

test("a failed change of the lines is reported, and drops the client only if the port has such lines", async (t) => {
  for (const signals of [{ cts: true, dsr: true, dcd: false }, undefined]) {
    const { tcp, serial, faults } = connected();
    Object.assign(
      serial.on("error", (error) => faults.push(error.message)),
      {
        setLines: () => Promise.reject(new Error("The port refused.")),
        status: async () => ({ settings: SETTINGS, lines: LINES, signals }),
      },
    );
    tcp.push(encode(commandOf(5, [9])));
    await until(() => faults.length > 0);
    t.is(faults[0], "The port refused.");
    t.is(serial.destroyed, signals !== undefined);
  }
});
