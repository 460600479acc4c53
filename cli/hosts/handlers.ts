import { setTimeout as sleep } from "node:timers/promises";
import type { Controller, Host } from "../../client/index.ts";
import { Problem } from "../../schemas/errors.ts";
import { runBulk, splitLabelArguments } from "../remote/bulk.ts";
import type { RemoteFlags, TargetFlags } from "../remote/flags.ts";
import { listAll } from "../remote/lists.ts";
import { collect, withController } from "../remote/requests.ts";
import { byName, type Columns, formatLabels, printDetails, printList, relativeTime } from "../remote/tables.ts";
import { printJson, printToStderr } from "../terminal.ts";

const DRAIN_POLL_MS = 1000;

interface HostListFlags extends RemoteFlags {
  selector?: string;
  search?: string;
  state?: Host["state"];
}

export type HostChange = "approve" | "drain" | "resume" | "revoke" | "rotate";

function describePresence({ online, last_seen_at, conflict, problems }: Host): string {
  const presence = online ? "online" : `offline${last_seen_at ? `, seen ${relativeTime(last_seen_at)}` : ""}`;
  const flags = problems.map(({ kind }) => (kind === "upgrade" ? "upgrading" : `${kind.toUpperCase()} ERROR`));
  return [presence, ...(conflict ? ["CONFLICT"] : []), ...flags].join(", ");
}

/** One row of `hosts show`. */
function problemRow({ kind, message, blocks_work }: Host["problems"][number]): [string, string] {
  if (kind === "upgrade") return ["Upgrade", message];
  const effect = kind === "config" ? " The last good config stays in force." : "";
  const title = `${kind.charAt(0).toUpperCase()}${kind.slice(1)} error`;
  return [title, `${message}${blocks_work ? " Until then it takes no work." : effect}`];
}

function describeUpgrade({ upgrade: { allowed, requested, failure } }: Host): string {
  if (failure) return `failed: ${failure}`;
  if (requested) return `requested, to ${requested}`;
  return allowed ? "allowed from the server" : "only on the host";
}

const summary: Columns<Host> = {
  HOST: ({ host_id }) => host_id,
  NAME: ({ name }) => name,
  STATE: ({ state }) => state,
  PRESENCE: describePresence,
  ADDRESS: ({ address }) => address,
};
const details: Columns<Host> = { AGENT: (host) => host.agent_version, LABELS: (host) => formatLabels(host.labels) };
export const columns = { ...summary, ...details };
/** What an operator checks before approving a host. */
const pendingColumns: Columns<Host> = {
  ...summary,
  HOSTNAME: ({ hostname }) => hostname,
  SERIAL: ({ hardware_serial }) => hardware_serial,
  ...details,
};

export function list({ selector, search, state, ...flags }: HostListFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const { items } = await listAll(controller, "hosts", { selector, search, state, history: flags.json === true });
    const hosts = byName(items);
    const none =
      selector || search || state ? "No host matches." : "There are no hosts yet. Add one with `muster token create`.";
    printList(flags, hosts, hosts.some((host) => host.state === "pending") ? pendingColumns : columns, none);
  });
}

export function show(reference: string, flags: RemoteFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const host = await controller.request("hosts/resolve", { reference });
    if (flags.json) return printJson(host);
    const devices = await collect(controller.list("devices/list", { host_id: host.host_id }));
    const facts = {
      Host: host.host_id,
      Name: host.name,
      State: host.state,
      Presence: describePresence(host),
      Conflict:
        host.conflict &&
        `A second machine at ${host.conflict.address} has this host's identity, as after cloning a disk. ` +
          "Run `muster agent reset` on the copy.",
      Hostname: host.hostname,
      Serial: host.hardware_serial,
      Address: host.address,
      Agent: host.agent_version,
      Upgrade: describeUpgrade(host),
      Config: host.config_digest && `sha256 ${host.config_digest}`,
      ...Object.fromEntries(host.problems.map(problemRow)),
      Labels: formatLabels(host.labels),
      Devices: `${devices.length}, of which ${devices.filter(({ online }) => online).length} online`,
      Secret: host.rotation_requested ? "rotation requested" : undefined,
    };
    printDetails(facts, host.history);
  });
}

export async function select(controller: Controller, selector: string, state?: Host["state"]): Promise<Host[]> {
  const { items } = await listAll(controller, "hosts", { selector, state, history: false });
  return byName(items.filter((host) => host.state !== "revoked"));
}

async function awaitDrained(controller: Controller, hosts: Host[]): Promise<void> {
  for (const { host_id, name } of hosts) {
    for (let told = false; ; told = true) {
      const { unfinished } = await controller.request("hosts/work", { host_id });
      if (unfinished === 0) break;
      if ((await controller.request("hosts/get", { host_id })).state === "active") {
        throw new Problem(`${name} has been resumed, so its work may never end. Drain it again.`);
      }
      if (!told) printToStderr(`Waiting for the work on ${name} to end: ${unfinished} unfinished.`);
      await sleep(DRAIN_POLL_MS);
    }
  }
}

export function change(verb: HostChange, references: string[], flags: TargetFlags & { wait?: boolean }): Promise<void> {
  if (flags.wait) return runBulk({ operation: "hosts/drain", columns, select, after: awaitDrained }, references, flags);
  if (verb !== "approve") return runBulk({ operation: `hosts/${verb}`, columns, select }, references, flags);
  const pending: typeof select = (controller, selector) => select(controller, selector, "pending");
  return runBulk({ operation: "hosts/approve", columns: pendingColumns, select: pending }, references, flags);
}

export function label(words: string[], flags: TargetFlags): Promise<void> {
  const { references, ...fields } = splitLabelArguments(words);
  return runBulk({ operation: "hosts/label", fields, columns, select }, references, flags);
}
