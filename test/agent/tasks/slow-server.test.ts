import { EventEmitter } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import test from "ava";
import { ServerLink } from "../../../agent/connection/server-link.ts";
import { Lease } from "../../../agent/tasks/lease.ts";
import { MusterError } from "../../../schemas/errors.ts";
import { until } from "../../support/process.ts";

const ANSWER_MS = 3000;

test("a lease is renewed by a server that always takes longer than the agent first waits", async (t) => {
  const timeouts = [];
  async function request(_operation, _fields, timeoutMs) {
    timeouts.push(timeoutMs);
    await sleep(Math.min(timeoutMs, ANSWER_MS));
    if (timeoutMs < ANSWER_MS) throw new MusterError("unavailable", "No answer.");
    return { lease_ms: 1000, cancel: false };
  }
  const link = new ServerLink();
  link.attach({ connection: { open: true, request }, events: new EventEmitter() });
  const lease = new Lease(link, { task_id: "t_1", lease_id: "l_1", lease_ms: 1000, retryable: false });
  t.teardown(() => lease.stop());
  lease.start();
  await until(() => lease.takenAt < Infinity);
  t.true(timeouts[0] < ANSWER_MS && timeouts[1] >= ANSWER_MS);
});
