import { PassThrough } from "node:stream";
import { setImmediate as turn } from "node:timers/promises";
import test from "ava";
import { SerialExpect } from "../../../agent/actions/serial-expect.ts";

test("output that nothing is waiting for is not kept without bound", async (t) => {
  const port = new PassThrough();
  const dialogue = new SerialExpect(port, () => {});
  for (const text of ["early", ".".repeat(3 * 2 ** 20), "late"]) port.emit("data", Buffer.from(text));
  const [match] = await dialogue.expect(/early|late/, new AbortController().signal);
  t.is(match, "late");
});

test("a simple pattern is not blamed for output that comes in very many reads", async (t) => {
  const port = new PassThrough();
  const waiting = new SerialExpect(port, () => {}).expect(/^login:/m, new AbortController().signal);
  for (let reads = 0; reads < 30_000; reads++) await turn(port.write("."));
  port.write("\r\nlogin:");
  t.is((await waiting)[0], "login:");
});
