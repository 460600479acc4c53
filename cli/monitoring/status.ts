import type { Concern } from "../../schemas/entities/monitoring.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { withController } from "../remote/requests.ts";
import { escapeControls, print, printJson } from "../terminal.ts";

const HEADINGS: Record<Concern["concern"], string> = {
  disk_space: "Servers that are short of disk space",
  host_problems: "Hosts that report a problem",
  pending_hosts: "Hosts that wait for approval",
  conflicts: "Hosts whose identity a second machine has",
  moved: "Devices that seem to have moved",
  quarantined: "Quarantined devices",
  faults: "Devices with a fault",
  flapping: "Devices that keep dropping off",
  occupied: "Devices that a lost task still occupies",
  unservable: "Tasks that nothing can serve",
  deferred: "Queued tasks that do not fit in the server's memory",
};

function describeCounts(states: Record<string, number>): string {
  const present = Object.entries(states).filter(([, count]) => count > 0);
  return present.map(([state, count]) => `${count} ${state}`).join(", ") || "none";
}

export async function status(flags: RemoteFlags): Promise<void> {
  const fleet = await withController(flags, (controller) => controller.request("fleet/status", {}));
  if (flags.json) return printJson(fleet);
  const { queued, offered, running, ...ended } = fleet.tasks.states;
  print(`Hosts    ${describeCounts(fleet.hosts.states)}; ${fleet.hosts.online} online`);
  print(`Devices  ${describeCounts(fleet.devices.states)}; ${fleet.devices.online} online`);
  print(`Tasks    ${describeCounts({ queued, offered, running })}; lately ended: ${describeCounts(ended)}`);
  for (const { concern, count, examples } of fleet.attention) {
    print(`\n${HEADINGS[concern]}: ${count}`);
    for (const { id, name, detail } of examples) print(escapeControls(`  ${id}  ${name}  ${detail}`));
  }
  if (fleet.attention.length === 0) print("\nNothing needs attention.");
  if (fleet.attention.some(({ kind }) => kind !== "server"))
    print("\nFor more on a host, device or task: muster inspect ID");
}
