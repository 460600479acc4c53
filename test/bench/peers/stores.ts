import assert from "node:assert/strict";
import { join } from "node:path";
import { digestFile } from "../../../client/files/digest.ts";
import { tempDir } from "../../support/process.ts";
import type { Bench, Peer } from "../harness/bench.ts";
import { packageVersion, programVersion } from "../harness/machine.ts";
import { type Amount, measure, warmMedianOf } from "../harness/meter.ts";
import { startProgram, startScript } from "../harness/programs.ts";
import type { Scope } from "../harness/scope.ts";
import { BOARDS } from "../load/host.ts";

const missingPackage = (name: string): string | undefined =>
  packageVersion(`peers/node_modules/${name}`) ? undefined : "npm ci --ignore-scripts --prefix test/bench/peers";

/** A script with a database of its own on the mongod that Muster uses. */
async function startOnMongo({ mongod }: Bench, scope: Scope, path: string, settings = {}) {
  const { db, uri } = mongod.newDatabase(scope);
  const { pid, step } = await startScript(scope, path, { uri, ...settings });
  async function measureStep(amount: Amount, name: string, argument: unknown) {
    await mongod.checkpoint();
    return measure({ node: pid, mongod: mongod.pid }, amount, () => step(name, argument));
  }
  return { db, step, measureStep };
}

export const mongoInserts = (count: number, device: object): Peer => ({
  name: "MongoDB, one insert each",
  async run(bench, scope) {
    const { db, measureStep } = await startOnMongo(bench, scope, "peers/mongo-alone.js", { device });
    const figure = await measureStep({ count }, "insert", count);
    assert.equal(await db.collection("devices").countDocuments(), count);
    return figure;
  },
});

export const mongoTasks: Peer = {
  name: "MongoDB alone, four batched writes",
  async run(bench, scope) {
    const { tasks: count, requestsAtOnce } = bench.sizes;
    const { db, measureStep } = await startOnMongo(bench, scope, "peers/mongo-alone.js");
    const figure = await measureStep({ count }, "runTasks", { count, atOnce: requestsAtOnce / 2 });
    assert.equal(await db.collection("tasks").countDocuments({ state: "succeeded" }), count);
    return figure;
  },
};

export const gridFs = (direction: "upload" | "download", file: string, amount: Amount): Peer => ({
  name: "GridFS alone",
  async run(bench, scope) {
    const { measureStep } = await startOnMongo(bench, scope, "peers/mongo-alone.js");
    const copy = join(tempDir(), "copy");
    const upload = await measureStep(amount, "upload", file);
    const download = await measureStep(amount, "download", copy);
    assert.deepEqual(await digestFile(copy), await digestFile(file));
    return { upload, download }[direction];
  },
});

/** Agenda locks the jobs of one name one at a time, so more names, like notifications, give it more in parallel. */
export const agendaTunings: Peer[] = [
  { name: "Agenda, 1 job name, polling", names: 1, notify: false, atOnce: 1000 },
  { name: `Agenda, ${BOARDS} job names, polling`, names: BOARDS, notify: false, atOnce: 1000 },
  { name: `Agenda, ${BOARDS} job names, notified`, names: BOARDS, notify: true },
].map(({ name, ...settings }) => ({
  name,
  missing: () => missingPackage("agenda"),
  async run(bench, scope) {
    const count = bench.sizes.agendaJobs;
    const { step, measureStep } = await startOnMongo(bench, scope, "peers/agenda.js", settings);
    await step("run", count / 10);
    const figure = await measureStep({ count }, "run", count);
    assert.equal(await step("finished"), count + count / 10);
    return figure;
  },
}));

export const agendaLatency = (pauseMs: number): Peer => ({
  name: "Agenda, notified",
  missing: () => missingPackage("agenda"),
  async run(bench, scope) {
    const { step } = await startOnMongo(bench, scope, "peers/agenda.js", { names: 1, notify: true, pauseMs });
    await step("run", bench.sizes.latencySamples);
    return warmMedianOf(bench.sizes.latencySamples, () => step("timeStart"));
  },
});

export const bullMq: Peer = {
  name: "BullMQ, appendfsync always",
  missing: () =>
    missingPackage("bullmq") ??
    (programVersion("redis-server", "--version") ? undefined : "apt-get install redis-server"),
  async run({ sizes }, scope) {
    const folder = tempDir();
    const socket = join(folder, "redis.sock");
    const place = ["--port", "0", "--unixsocket", socket, "--dir", folder];
    const durability = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""];
    const redis = startProgram(scope, "redis-server", [...place, ...durability]);
    await redis.waitFor(/ready to accept connections/i);
    const { pid, step } = await startScript(scope, "peers/bullmq.js", { socket, atOnce: sizes.requestsAtOnce });
    const count = sizes.tasks;
    await step("run", count / 4);
    const figure = await measure({ node: pid, redis: redis.child.pid }, { count }, () => step("run", count));
    assert.equal(await step("finished"), count + count / 4);
    return figure;
  },
};
