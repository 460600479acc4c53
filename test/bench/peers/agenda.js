// Agenda, submitting and working in one process, which is what its in-memory notifications need.
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { MongoBackend } from "@agendajs/mongo-backend";
import { Agenda, InMemoryNotificationChannel } from "agenda";
import { serveSteps, settings } from "../harness/steps.js";
import { times } from "../harness/times.js";
import { db } from "./database.js";

const { names, notify, pauseMs, atOnce = 100 } = settings;

const agenda = new Agenda({
  backend: new MongoBackend({ mongo: db, collection: "jobs", ensureIndex: true }),
  notificationChannel: notify ? new InMemoryNotificationChannel() : undefined,
  processEvery: notify ? 1000 : 100,
  maxConcurrency: atOnce,
  defaultConcurrency: atOnce,
});
let onStart = () => {};
for (let name = 0; name < names; name++) agenda.define(`noop${name}`, async () => onStart());
await agenda.start();

let submitted = 0;
const submit = (index) => agenda.now(`noop${submitted++ % names}`, { index });
const finished = () => db.collection("jobs").countDocuments({ lastFinishedAt: { $ne: null }, failedAt: null });

serveSteps({
  async run(count) {
    let left = count;
    const started = new Promise((resolve) => {
      onStart = () => --left === 0 && resolve();
    });
    await Promise.all([times(count, atOnce, submit), started]);
    while ((await finished()) < submitted) await sleep(5);
  },
  async timeStart() {
    await sleep(pauseMs);
    let startedAt;
    onStart = () => {
      startedAt = performance.now();
    };
    const sent = performance.now();
    await Promise.all([once(agenda, "complete"), submit(0)]);
    return startedAt - sent;
  },
  finished,
});
