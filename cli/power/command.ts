import type { Command } from "commander";
import { type PowerCommand, powerCommands } from "../../schemas/entities/power.ts";
import { lazy, roleOption } from "../options.ts";
import { remoteCommand, reservationOption } from "../remote/flags.ts";

const DESCRIPTIONS: Record<PowerCommand, string> = {
  on: "Switch a device on.",
  off: "Switch a device off.",
  cycle: "Switch a device off, and on again.",
  status: "Print on, off or unknown.",
};

const TARGET = `
The target is a device's name or id, a selector that matches one device, or a reservation's id.
The default is MUSTER_RESERVATION. A reserved device is switched only through its reservation.`;

export function addPowerCommand(program: Command): void {
  const power = program.command("power").description("Switch a device's power.");
  for (const command of powerCommands) {
    remoteCommand(power, `${command} [target]`, DESCRIPTIONS[command])
      .addOption(reservationOption())
      .addOption(roleOption())
      .addHelpText("after", TARGET)
      .action(lazy(async () => (await import("./power.ts")).power.bind(undefined, command)));
  }
}
