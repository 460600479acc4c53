import { copyFileSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import { type Controller, connect } from "../../../client/index.ts";
import { freePort, MAIN, tempDir } from "../../support/process.ts";
import type { Bench } from "./bench.ts";
import { type Amount, type Figure, measure } from "./meter.ts";
import { cutProfile, monotonicMicros, type Phase } from "./profile.ts";
import { COLLECTABLE, type Program, startProgram } from "./programs.ts";
import type { Scope } from "./scope.ts";

/** Simulated hosts report only when a scenario tells them to, and must not be taken for silent meanwhile. */
const NEVER_SILENT_SECONDS = 3600;

export type Muster = Awaited<ReturnType<typeof startMuster>>;

/** A real `muster server` with a database of its own, or its `sibling`'s. Its end also closes every connection of the generator to it. */
export async function startMuster(
  bench: Bench,
  scope: Scope,
  { heartbeatSeconds = NEVER_SILENT_SECONDS, sibling = undefined } = {},
) {
  const { mongod, profileDir, main = MAIN } = bench;
  const { db, uri } = sibling ?? mongod.newDatabase(scope);
  const dataDir = tempDir();
  if (sibling) copyFileSync(join(sibling.dataDir, "ca-key.pem"), join(dataDir, "ca-key.pem"));
  const [port, httpPort] = [await freePort(), await freePort()];
  const flags = [
    `--data-dir=${dataDir}`,
    `--port=${port}`,
    `--http-port=${httpPort}`,
    `--mongodb-uri=${uri}`,
    `--heartbeat-seconds=${heartbeatSeconds}`,
  ];
  const profiling = profileDir ? ["--cpu-prof", `--cpu-prof-dir=${dataDir}`, "--cpu-prof-name=whole.cpuprofile"] : [];
  const phases: Phase[] = [];

  async function start(): Promise<void> {
    muster.program = startProgram(scope, process.execPath, [...COLLECTABLE, ...profiling, main, "server", ...flags]);
    scope.defer(() => phases.length > 0 && stop());
    await muster.program.waitFor("is ready");
    const admin = await connect(muster.profilePath);
    scope.defer(() => admin.close());
    muster.admin = admin;
  }

  /** Node writes a profile only at a clean exit. */
  async function stop(): Promise<void> {
    await muster.admin.close();
    await muster.program.stop();
    if (phases.length === 0) return;
    mkdirSync(profileDir, { recursive: true });
    cutProfile(join(dataDir, "whole.cpuprofile"), phases.splice(0), profileDir);
  }

  /** Marks the time that `work` takes for a profile of this name. */
  async function phase<T>(name: string, work: () => Promise<T>): Promise<T> {
    await mongod.checkpoint();
    const from = monotonicMicros();
    const result = await work();
    if (profileDir) phases.push({ name, from, to: monotonicMicros() });
    return result;
  }

  const muster = {
    main,
    port,
    httpPort,
    dataDir,
    uri,
    db,
    profilePath: join(dataDir, "admin.json"),
    admin: undefined as Controller,
    program: undefined as Program,
    restart: () => stop().then(start),
    phase,
    measure: (name: string, amount: Amount, work: () => Promise<unknown>): Promise<Figure> =>
      phase(name, () => measure({ muster: muster.program.child.pid, mongod: mongod.pid }, amount, work)),
  };
  await start();
  return muster;
}
