import { type Command, Option } from "commander";
import { lazy, setting } from "../options.ts";
import { remoteCommand, type TargetFlags, targetedCommand } from "../remote/flags.ts";
import type { DeviceChange } from "./handlers.ts";

const changes: Record<DeviceChange, string> = {
  quarantine: "Give devices no work but recovery actions, until they are released.",
  release: "End the quarantine of devices, and any suspicion from their failures.",
  retire: "Take devices out of the fleet. Their records are kept.",
  restore: "Bring retired devices back.",
};

export function addDevicesCommand(program: Command): void {
  const devices = program.command("devices").alias("device").description("See and manage what is plugged into hosts.");
  const actions = (): Promise<typeof import("./handlers.ts")> => import("./handlers.ts");

  remoteCommand(devices, "list", "List devices.")
    .option("-l, --selector <selector>", "only those whose labels match, such as board=esp32")
    .option("--host <host>", "only this host's")
    .option("--search <words>", "only those with every word in their name, id, serial, labels, host or holder")
    .option("--held", "only those that a reservation or a task holds")
    .addOption(new Option("--free", "only those that nothing holds").conflicts(["held", "mine"]))
    .option("--mine", "only those that this key holds")
    .option("--all", "include retired devices")
    .action(lazy(async () => (await actions()).list));

  remoteCommand(devices, "show <device>", "Show a device, by name, host/name, id or the start of its id.").action(
    lazy(async () => (await actions()).show),
  );

  targetedCommand(devices, "label <devices-and-labels...>", "Set labels as key=value, or remove them as key-.").action(
    lazy(async () => (await actions()).label),
  );

  const replace = "Retire a device whose board is now another, which gets its labels and quarantine.";
  remoteCommand(devices, "replace <old> <new>", replace).action(lazy(async () => (await actions()).replace));

  for (const [verb, description] of Object.entries(changes)) {
    const command = targetedCommand(devices, `${verb} [devices...]`, description).action(
      async (references: string[], flags: TargetFlags) =>
        (await actions()).change(verb as DeviceChange, references, flags),
    );
    if (verb === "quarantine") command.addOption(setting("--reason <text>", "why, for whoever looks at the device"));
  }
}
