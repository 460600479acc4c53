import { spawnSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { availableParallelism, cpus, loadavg, machine, release, totalmem } from "node:os";
import { benchPath } from "./programs.ts";

/** Each gives undefined for what is not installed. */
export function packageVersion(folder: string): string | undefined {
  const path = benchPath(`${folder}/package.json`);
  return existsSync(path) ? JSON.parse(readFileSync(path, "utf8")).version : undefined;
}

export function programVersion(command: string, flag: string): string | undefined {
  return spawnSync(command, [flag], { encoding: "utf8" }).stdout?.match(/\d+\.\d+\.\d+/)?.[0];
}

/** Node has already raised its soft limit to the hard one, and its children inherit that. */
export function requireOpenFiles(needed: number): void {
  const allowed = Number(/Max open files\s+(\d+)/.exec(readFileSync("/proc/self/limits", "utf8"))[1]);
  if (allowed < needed) throw new Error(`This needs ${needed} open files, and \`ulimit -Hn\` allows ${allowed}.`);
}

export function describeMachine(mongoVersion: string, peers: boolean): string[] {
  const versions = {
    Muster: packageVersion("../.."),
    Node: process.versions.node,
    OpenSSL: process.versions.openssl,
    MongoDB: mongoVersion,
    Aedes: packageVersion("../../node_modules/aedes"),
    ...(peers && {
      Mosquitto: programVersion("mosquitto", "-h"),
      Agenda: packageVersion("peers/node_modules/agenda"),
      BullMQ: packageVersion("peers/node_modules/bullmq"),
      ser2net: programVersion("ser2net", "-v"),
      Redis: programVersion("redis-server", "--version"),
    }),
  };
  const installed = Object.entries(versions).filter(([, version]) => version);
  return [
    `Hardware: ${availableParallelism()} cores of ${cpus()[0].model}, ${(totalmem() / 2 ** 30).toFixed(0)} GiB, ` +
      `Linux ${release()} on ${machine()}. Load average at the start: ${loadavg()[0].toFixed(2)}.`,
    `Versions: ${installed.map((entry) => entry.join(" ")).join(", ")}.`,
  ];
}
