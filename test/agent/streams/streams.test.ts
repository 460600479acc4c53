import test from "ava";
import fc from "fast-check";
import { usesSerial } from "../../../agent/streams/port-use.ts";
import { ReplayBuffer } from "../../../agent/streams/replay-buffer.ts";
import { Keyboard } from "../../../cli/reserve/console/keyboard.ts";
import { sequenceOf } from "../../../client/console/rfc2217/line-sequence.ts";
import { encode, IAC, LONGEST_SUBNEGOTIATION, TelnetParser } from "../../../client/console/rfc2217/telnet.ts";

const RUNS = { seed: 2217, numRuns: 500 };
const byte = fc.oneof(fc.nat(255), fc.integer({ min: 240, max: 255 }), fc.constant(IAC));
const bytes = (minLength = 0) =>
  fc.array(byte, { minLength, maxLength: 60, size: "max" }).map((all) => Buffer.from(all));

function joined(events) {
  return events.reduce((all, event) => {
    if (event.type !== "data" || all.at(-1)?.type !== "data") return all.concat(event);
    return all.with(-1, { type: "data", data: Buffer.concat([all.at(-1).data, event.data]) });
  }, []);
}

function parseInPieces(stream, cuts) {
  const parser = new TelnetParser();
  const edges = [0, ...cuts.map((cut) => cut % (stream.length + 1)).sort((a, b) => a - b), stream.length];
  return joined(edges.slice(1).flatMap((end, index) => parser.parse(stream.subarray(edges[index], end))));
}

test("Telnet events come back as they were sent, however the stream is cut", (t) => {
  const event = fc.oneof(
    bytes(1).map((data) => ({ type: "data", data })),
    fc.tuple(fc.integer({ min: 251, max: 254 }), byte).map(([verb, option]) => ({ type: "option", verb, option })),
    bytes().map((body) => ({ type: "subnegotiation", body })),
  );
  const roundTrip = fc.property(fc.array(event), fc.array(fc.nat()), (events, cuts) => {
    t.deepEqual(parseInPieces(Buffer.concat(events.map(encode)), cuts), joined(events));
  });
  fc.assert(roundTrip, RUNS);
});

test("any bytes at all are parsed the same in pieces as whole, and an endless command is dropped", (t) => {
  const sameInPieces = fc.property(bytes(), fc.array(fc.nat()), (stream, cuts) => {
    t.deepEqual(parseInPieces(stream, cuts), parseInPieces(stream, []));
  });
  fc.assert(sameInPieces, RUNS);
  const long = encode({ type: "subnegotiation", body: Buffer.alloc(100 * LONGEST_SUBNEGOTIATION) });
  t.deepEqual(parseInPieces(Buffer.concat([long, Buffer.from("ok")]), []), [{ type: "data", data: Buffer.from("ok") }]);
});

test("esptool's reset, as pyserial spaces it out, raises DTR and drops RTS in one step", (t) => {
  const asked = [
    ["dtr", false, 0],
    ["rts", true, 50],
    ["dtr", false, 100],
    ["dtr", true, 250],
    ["rts", false, 300],
    ["dtr", true, 350],
    ["dtr", false, 450],
  ];
  const changes = asked.map(([line, on, at]) => ({ line, on, at }));
  t.deepEqual(sequenceOf(changes, 500).slice(2), [
    { dtr: false, hold_ms: 150 },
    { dtr: true, rts: false, hold_ms: 50 },
    { dtr: true, hold_ms: 100 },
    { dtr: false, hold_ms: 50 },
  ]);
  const deliberate = [changes[3], { ...changes[4], at: 500 }];
  t.deepEqual(sequenceOf(deliberate, 500), [
    { dtr: true, hold_ms: 250 },
    { rts: false, hold_ms: 0 },
  ]);
});

test("the replay gives the latest bytes by their offsets, with the time that each was read", (t) => {
  const latest = fc.property(fc.array(bytes(1), { minLength: 1 }), fc.integer({ min: 1, max: 100 }), (chunks, room) => {
    const replay = new ReplayBuffer(room);
    for (const [index, chunk] of chunks.entries()) replay.append(chunk, index * 1000);
    const read = [];
    while (replay.start + read.length < replay.end) {
      const { data, at } = replay.read(replay.start + read.length, 7);
      read.push(...[...data].map((value) => [value, at]));
    }
    t.deepEqual(read, chunks.flatMap((chunk, index) => [...chunk].map((value) => [value, index * 1000])).slice(-room));
  });
  fc.assert(latest, { ...RUNS, numRuns: 200 });

  const long = new ReplayBuffer(1_000_000);
  for (let index = 0; index < 100_000; index++) long.append(Buffer.of(index), index * 1000);
  t.deepEqual([long.read(0, 1).at, long.read(99_999, 1).at], [0, 99_999_000]);
});

test("a console gives up its port to whatever might use it, and to nothing else", (t) => {
  const uses = [
    { run: ["esptool", "{tty}"], uses_serial: false },
    { run: ["./flash.sh"] },
    { run: ["x"], env: { A: "{console.tty}" }, recovery: true },
    { run: ["x", "{serial}"], uses_serial: true },
    { builtin: "exec" },
  ];
  const spares = [
    { run: ["uhubctl", "{hub}"] },
    { run: ["./power.sh"], recovery: true },
    { run: ["openocd"], forward: 3333 },
    { run: ["./relay.sh"], uses_serial: false },
  ];
  t.deepEqual([...uses, ...spares].filter(usesSerial), uses);
});

test("the escape menu keeps its keys from the board, wherever the input is cut", (t) => {
  const keys = Buffer.from("a\x1d\x1db\x1ds96x\x1ds96009\x7f\r\x1db\xe9\x1dq", "latin1");
  for (const size of [1, 3, keys.length]) {
    const did = [];
    const never = (value) => new Promise(() => did.push(JSON.stringify(value)));
    const serial = { write: (data) => did.push(data.toString("latin1")), configure: never, setLines: never };
    const keyboard = new Keyboard(serial, { say() {}, echo() {}, quit: () => did.push("quit") });
    for (let at = 0; at < keys.length; at += size) keyboard.press(keys.subarray(at, at + size));
    t.is(did.join(""), 'a\x1db{"baud":9600}{"break":true,"hold_ms":250}\xe9quit');
  }
});
