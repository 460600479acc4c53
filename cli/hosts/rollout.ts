import { setTimeout as sleep } from "node:timers/promises";
import pLimit from "p-limit";
import type { Controller, Host } from "../../client/index.ts";
import { reinstallAdvice } from "../../schemas/entities/upgrade.ts";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import { runBulk, withTargets } from "../remote/bulk.ts";
import type { TargetFlags } from "../remote/flags.ts";
import { type Columns, printList } from "../remote/tables.ts";
import { counted, escapeControls, printToStderr } from "../terminal.ts";
import { columns, select } from "./handlers.ts";

const POLL_MS = 1000;
/** Well past a trial and its rollback. */
const OFFLINE_POLLS = 600;
/** What no host's name is taken to hold. `pool` alone matches every host. */
const SELECTOR = /[=!,]|^pool$/;

interface Row {
  host_id: string;
  name: string;
  result: "upgraded" | "current" | "skipped" | "failed" | "not started";
  agent_version: string | null;
  reason?: string | undefined;
}

const resultColumns: Columns<Row> = {
  HOST: ({ host_id }) => host_id,
  NAME: ({ name }) => name,
  RESULT: ({ result }) => result,
  AGENT: ({ agent_version }) => agent_version,
  REASON: ({ reason }) => reason,
};

function rowOf({ host_id, name, agent_version }: Host, result: Row["result"], reason?: string): Row {
  return { host_id, name, result, agent_version, reason };
}

/** Undefined for a host that is to be upgraded. One whose upgrade has begun is waited for, even while it is offline. */
function passOver(host: Host, version: string): Row | undefined {
  if (host.upgrade.requested === version) return undefined;
  if (host.agent_version === version) return rowOf(host, "current");
  if (host.state === "pending" || host.state === "revoked") return rowOf(host, "skipped", `It is ${host.state}.`);
  if (!host.upgrade.allowed) {
    const reason = reinstallAdvice(host.agent_version) ?? "Its config does not have `remote_upgrade: true`.";
    return rowOf(host, "skipped", reason);
  }
  return host.online ? undefined : rowOf(host, "skipped", "It is offline.");
}

async function upgradeOne(controller: Controller, { host_id }: Host, version: string): Promise<Row> {
  let host = await controller.request("hosts/get", { host_id });
  const passed = passOver(host, version);
  if (passed) return passed;
  try {
    host = await controller.request("hosts/upgrade", { host_id, version });
  } catch (error) {
    if (!(error instanceof MusterError && ["conflict", "revoked"].includes(error.code))) throw error;
    return rowOf(host, "failed", messageOf(error));
  }
  printToStderr(escapeControls(`Upgrading ${host.name}, once its work has ended. It takes no new work until then.`));
  for (let offline = 0; host.upgrade.requested; offline = host.online ? 0 : offline + 1) {
    if (host.state === "revoked") return rowOf(host, "failed", "It has been revoked.");
    if (offline === OFFLINE_POLLS) return rowOf(host, "failed", "It has gone offline, and has not come back.");
    await sleep(POLL_MS);
    host = await controller.request("hosts/get", { host_id });
  }
  if (host.agent_version === version && !host.upgrade.failure) return rowOf(host, "upgraded");
  return rowOf(host, "failed", host.upgrade.failure ?? "It was cancelled, or asked for another version.");
}

/** One host goes first, so that a bad release costs one trial. After a failure, no more are started. */
async function rollOut(controller: Controller, hosts: Host[], atOnce: number): Promise<Row[]> {
  const { version } = await controller.request("server/release", {});
  const limit = pLimit(1);
  let stopped = false;
  async function attempt(host: Host): Promise<Row> {
    if (stopped) return rowOf(host, "not started");
    const row = await upgradeOne(controller, host, version).catch((error: unknown) => {
      stopped = true;
      throw error;
    });
    printToStderr(escapeControls(`${row.name}: ${row.result}.`));
    if (row.result === "failed") stopped = true;
    if (row.result === "upgraded") limit.concurrency = atOnce;
    return row;
  }
  // A rollout that is run again first waits for what the last one began.
  const begunFirst = hosts.toSorted((one, other) => +!one.upgrade.requested - +!other.upgrade.requested);
  return Promise.all(begunFirst.map((host) => passOver(host, version) ?? limit(attempt, host)));
}

export function upgrade(words: string[], flags: TargetFlags & { atOnce: number; cancel?: boolean }): Promise<void> {
  const selector = words.length === 1 && flags.selector === undefined && SELECTOR.test(`${words}`) && words[0];
  const [named, targetFlags] = selector ? [[], { ...flags, selector }] : [words, flags];
  // Cancelling harms no host, so a selector needs no confirmation.
  if (flags.cancel)
    return runBulk({ operation: "hosts/cancel-upgrade", columns, select }, named, { ...targetFlags, yes: true });
  return withTargets({ operation: "hosts/upgrade", columns, select }, named, targetFlags, async (controller, hosts) => {
    const distinct = [...new Map(hosts.map((host) => [host.host_id, host])).values()];
    const rows = await rollOut(controller, distinct, flags.atOnce);
    printList(flags, rows, resultColumns, "");
    const count = (result: Row["result"]): number => rows.filter((row) => row.result === result).length;
    if (count("failed")) {
      throw new Problem(
        `The rollout stopped: ${counted(count("failed"), "host")} failed. Mend that, and run this again.`,
      );
    }
    if (count("skipped") === rows.length) throw new Problem("None of these hosts can be upgraded now.");
  });
}
