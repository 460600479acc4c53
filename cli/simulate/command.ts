import { type Command, Option } from "commander";
import { lazy, wholeNumber } from "../options.ts";
import { remoteCommand } from "../remote/flags.ts";

export function addSimulateCommand(program: Command): void {
  const remove = new Option("--remove", "only delete every simulated host, from this or any earlier run");
  remoteCommand(program, "simulate", "Connect a simulated fleet, in a pool of its own, until Ctrl-C.")
    .option("--hosts <number>", "how many hosts, each on a connection of its own", wholeNumber(1, 20_000), 25)
    .option("--devices <number>", "how many devices on each", wholeNumber(0, 16), 4)
    .option("--keep", "leave the hosts in the fleet afterwards, offline")
    .addOption(remove.conflicts(["hosts", "devices", "keep"]))
    .action(lazy(async () => (await import("./simulate.ts")).simulate));
}
