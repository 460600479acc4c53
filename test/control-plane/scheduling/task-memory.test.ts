// With QUEUE_HEAP_MIB set, this fills a heap of that size with every shape, and prints what each took.
import test from "ava";
import { bearer, httpUrl } from "../../support/callers.ts";
import { startMongo } from "../../support/mongo.ts";
import { fill, heapOf, heapUsed, newRunner, shapes } from "../../support/queue.ts";
import { digestOf } from "../../support/raw-host.ts";
import { anotherDatabase, startServer } from "../../support/server.ts";

const MIB = 2 ** 20;
const HEAP_MIB = Number(process.env.QUEUE_HEAP_MIB ?? 128);
const QUICK = ["tasks with deadlines and selectors of their own", "64 long labels"];

const mongo = await startMongo();
test.after.always(() => mongo.stop());

for (const name of process.env.QUEUE_HEAP_MIB ? Object.keys(shapes) : QUICK) {
  test.serial(
    `a queue full of ${name} takes no more than its limit, and can be cancelled after a restart`,
    async (t) => {
      const server = await startServer({ env: heapOf(HEAP_MIB), mongoUri: anotherDatabase({ mongoUri: mongo.uri }) });
      t.teardown(() => server.dispose());
      const empty = await heapUsed(server);
      const file = digestOf("firmware");
      let [queued, message] = [0, ""];
      while (!message.startsWith("The queue is full")) {
        const runner = await newRunner(t, server, { queue_share: 80 });
        const upload = { method: "PUT", body: "firmware", headers: bearer(runner.profile) };
        await fetch(httpUrl(server, `/v1/files/${file.sha256}`), upload);
        const { accepted, refusal } = await fill(runner, () => shapes[name](file));
        t.is(refusal.code, "rate_limited", refusal.message);
        [queued, message] = [queued + accepted, refusal.message];
      }
      const limit = Number(/([\d.]+) MiB/.exec(message)[1]) * MIB;
      const full = (await heapUsed(server)) - empty;
      await server.stop("SIGKILL");
      await server.start();
      const restarted = (await heapUsed(server)) - empty;
      const began = performance.now();
      const { stdout, stderr } = await server.cli("tasks", "cancel", "--selector", "pool", "--yes");
      t.is(stdout, `Cancelled ${queued} tasks.\n`, stderr);
      const sizes = [limit, full, restarted].map((bytes) => (bytes / MIB).toFixed(1));
      t.log(
        `${queued} tasks. MiB allowed, taken, after a restart: ${sizes}. Cancelled in ${Math.round(performance.now() - began)} ms.`,
      );
      // Compiled code, connections and the cache of parsed selectors grow too.
      t.true(Math.max(full, restarted) < limit + 6 * MIB);
    },
  );
}
