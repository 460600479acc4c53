// BullMQ, submitting and working in one process. Finished jobs are kept, with their results.
import { Queue, Worker } from "bullmq";
import { Redis } from "ioredis";
import { serveSteps, settings } from "../harness/steps.js";
import { times } from "../harness/times.js";

/** BullMQ's guide suggests 100 to 300 for jobs that only wait. */
const CONCURRENCY = 200;

const connect = () => new Redis({ path: settings.socket, maxRetriesPerRequest: null });
const queue = new Queue("bench", { connection: connect() });
const worker = new Worker("bench", async (job) => job.data, { connection: connect(), concurrency: CONCURRENCY });
await worker.waitUntilReady();

serveSteps({
  async run(count) {
    let left = count;
    const completed = new Promise((resolve) => worker.on("completed", () => --left === 0 && resolve()));
    await Promise.all([times(count, settings.atOnce, (index) => queue.add("noop", { index })), completed]);
    worker.removeAllListeners("completed");
  },
  finished: () => queue.getCompletedCount(),
});
