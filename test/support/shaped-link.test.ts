import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { buffer } from "node:stream/consumers";
import test from "ava";
import { newLink } from "./shaped-link.ts";

async function echoBehind(t, shape) {
  const echo = createServer({ allowHalfOpen: true }, (socket) => socket.on("error", () => {}).pipe(socket));
  await once(echo.listen(0, "127.0.0.1"), "listening");
  const link = newLink(shape);
  t.teardown(() => [link.close(), echo.close()]);
  const port = await link.listen({ host: "127.0.0.1", port: echo.address().port });
  return { link, dial: () => connect(port, "127.0.0.1").on("error", () => {}) };
}

test("a link passes every byte in order, counts it, and is no faster than its shape", async (t) => {
  const { link, dial } = await echoBehind(t, { roundTripMs: 200, bitsPerSecond: 8e6 });
  const sent = [randomBytes(200_000), randomBytes(200_000)];
  const began = performance.now();
  t.deepEqual(await Promise.all(sent.map((data) => buffer(dial().end(data)))), sent);
  t.true(performance.now() - began > 200 + 200 + 350);
  t.deepEqual(link.bytes, { up: 400_000, down: 400_000 });
});

test("a forgotten flow stays open and silent, while a new one works", async (t) => {
  const { link, dial } = await echoBehind(t, {});
  const old = dial();
  old.write("a");
  await once(old, "data");
  link.forgetFlows();
  old.end("b");
  t.is(String(await buffer(dial().end("c"))), "c");
  t.like(old, { bytesRead: 1, readableEnded: false });
  link.cut();
  await new Promise((closed) => old.on("close", closed));
});
