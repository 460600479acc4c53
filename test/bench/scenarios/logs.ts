import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import type { Bench, Scenario } from "../harness/bench.ts";
import type { Amount } from "../harness/meter.ts";
import { times } from "../harness/times.js";
import type { Sizes } from "../sizes.ts";
import { sharedWorkerPool } from "./tasks.ts";

const READERS = 16;

/** Tasks write their logs side by side, one append at a time each, and then the library reads them all back. */
async function writeAndRead(bench: Bench, name: string, shape: Sizes["bulkLogs"], amount: Amount) {
  const { writers, appends, bytes } = shape;
  const { muster, run, checkResults } = await sharedWorkerPool(bench);
  const piece = randomBytes(bytes);
  const parts = [{ stream: "stdout", data: piece.toString("base64") }];
  const taskIds: string[] = [];
  const written = await muster.measure(`${name}-write`, amount, () =>
    run(writers, (caller, lease) => {
      taskIds.push(lease.task_id);
      return times(appends, 1, (index) => caller.request("log", { ...lease, offset: index * bytes, parts }));
    }),
  );
  await checkResults();
  const logs: Buffer[][] = taskIds.map(() => []);
  const read = await muster.measure(`${name}-read`, amount, () =>
    times(writers, READERS, async (index) => {
      for await (const { data } of muster.admin.logs(taskIds[index])) logs[index].push(data);
    }),
  );
  const expected = Buffer.alloc(appends * bytes, piece);
  assert.equal(logs.filter((log) => Buffer.concat(log).equals(expected)).length, writers, "a log came back changed");
  return { written, read };
}

export const logs: Scenario = async (bench) => {
  const { bulkLogs: bulk, lineLogs: lines } = bench.sizes;
  const mebibytes = (bulk.writers * bulk.appends * bulk.bytes) / 2 ** 20;
  const inBulk = await writeAndRead(bench, "logs", bulk, { count: mebibytes, unit: "MiB/s" });
  bench.report(`Logs of ${bulk.writers} tasks, stored ${bulk.bytes / 1024} KiB at a time`, inBulk.written);
  bench.report("Those logs read back", inBulk.read);
  const byLine = await writeAndRead(bench, "log-lines", lines, { count: lines.writers * lines.appends });
  bench.report(`Log lines of ${lines.writers} tasks, stored one at a time`, byLine.written);
  bench.report("Those lines read back", byLine.read);
};
