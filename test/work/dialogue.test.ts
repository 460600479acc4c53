import { PassThrough } from "node:stream";
import test from "ava";
import { Dialogue } from "../../agent/work/dialogue.ts";

test("output that nothing is waiting for is not kept without bound", async (t) => {
  const port = new PassThrough();
  const dialogue = new Dialogue(port, () => {});
  for (const text of ["early", ".".repeat(3 * 2 ** 20), "late"]) port.emit("data", Buffer.from(text));
  const [match] = await dialogue.expect(/early|late/, new AbortController().signal);
  t.is(match, "late");
});
