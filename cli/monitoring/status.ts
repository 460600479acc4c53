import type { FleetStatus } from "../../schemas/entities/monitoring.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { withController } from "../remote/requests.ts";
import { escapeControls, print, printJson } from "../terminal.ts";

function describeCounts(states: Record<string, number>): string {
  const present = Object.entries(states).filter(([, count]) => count > 0);
  return present.map(([state, count]) => `${count} ${state}`).join(", ") || "none";
}

/** What has left the fleet comes last, and is not in the total. */
function describePresence({ online, total, states }: FleetStatus["hosts" | "devices"]): string {
  const { revoked = 0, retired = 0, ...inFleet }: Record<string, number> = states;
  const left = revoked + retired > 0 ? `; not counted: ${describeCounts({ revoked, retired })}` : "";
  return `${describeCounts(inFleet)}; ${online} online${online < total ? `, ${total - online} offline` : ""}${left}`;
}

export async function status(flags: RemoteFlags): Promise<void> {
  const fleet = await withController(flags, (controller) => controller.request("fleet/status", {}));
  if (flags.json) return printJson(fleet);
  const { queued, offered, running, ...ended } = fleet.tasks.states;
  print(`Hosts    ${describePresence(fleet.hosts)}`);
  print(`Devices  ${describePresence(fleet.devices)}`);
  print(`Tasks    ${describeCounts({ queued, offered, running })}; lately ended: ${describeCounts(ended)}`);
  for (const { summary, count, examples } of fleet.attention) {
    print(`\n${summary}:`);
    for (const { id, name, detail } of examples) print(escapeControls(`  ${id}  ${name}  ${detail}`));
    if (count > examples.length) print("  ...");
  }
  if (fleet.attention.length === 0) print("\nNothing needs attention.");
  if (fleet.attention.some(({ kind }) => kind === "host" || kind === "device" || kind === "task"))
    print("\nFor more on a host, device or task: muster inspect ID");
}
