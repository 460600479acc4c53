import type { Command } from "commander";
import { setting } from "../options.ts";
import { type RemoteFlags, remoteCommand, type TargetFlags, targetedCommand } from "../remote/flags.ts";

export interface DeviceListFlags extends RemoteFlags {
  selector?: string;
  host?: string;
  all?: boolean;
}

export interface DeviceChangeFlags extends TargetFlags {
  reason?: string;
}

const changes = {
  quarantine: "Give devices no work but recovery actions, until they are released.",
  release: "End the quarantine of devices.",
  retire: "Take devices out of the fleet. Their records are kept.",
  restore: "Bring retired devices back.",
};

export type DeviceChange = keyof typeof changes;

export function addDevicesCommand(program: Command): void {
  const devices = program.command("devices").alias("device").description("See and manage what is plugged into hosts.");
  const actions = (): Promise<typeof import("./actions.ts")> => import("./actions.ts");

  remoteCommand(devices, "list", "List devices.")
    .option("-l, --selector <selector>", "only those whose labels match, such as board=esp32")
    .option("--host <host>", "only this host's")
    .option("--all", "include retired devices")
    .action(async (flags: DeviceListFlags) => (await actions()).list(flags));

  remoteCommand(devices, "show <device>", "Show a device, by name, host/name, id or the start of its id.").action(
    async (reference: string, flags: RemoteFlags) => (await actions()).show(reference, flags),
  );

  targetedCommand(devices, "label <devices-and-labels...>", "Set labels as key=value, or remove them as key-.").action(
    async (words: string[], flags: TargetFlags) => (await actions()).label(words, flags),
  );

  for (const [verb, description] of Object.entries(changes)) {
    const command = targetedCommand(devices, `${verb} [devices...]`, description).action(
      async (references: string[], flags: DeviceChangeFlags) =>
        (await actions()).change(verb as DeviceChange, references, flags),
    );
    if (verb === "quarantine") command.addOption(setting("--reason <text>", "why, for whoever looks at the device"));
  }
}
