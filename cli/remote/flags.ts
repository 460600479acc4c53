import type { Command } from "commander";
import { setting } from "../options.ts";

export interface RemoteFlags {
  profile?: string;
  dataDir?: string;
  json?: boolean;
}

export interface TargetFlags extends RemoteFlags {
  selector?: string;
  file?: string;
  yes?: boolean;
}

/** A subcommand that talks to a server. */
export function remoteCommand(parent: Command, nameAndArguments: string, description: string): Command {
  return parent
    .command(nameAndArguments)
    .description(description)
    .addOption(setting("--profile <file>", "the server and key to use (default: the local server's admin)"))
    .addOption(setting("--data-dir <folder>", "the local server's data folder, to find its admin's profile"))
    .addOption(setting("--json", "print JSON"));
}

/** A subcommand that acts on one thing, or on many. */
export function targetedCommand(parent: Command, nameAndArguments: string, description: string): Command {
  return remoteCommand(parent, nameAndArguments, description)
    .option("-l, --selector <selector>", "act on all whose labels match")
    .option("--file <file>", "act on those named in a file, one a line")
    .option("-y, --yes", "do not ask before acting on a selector's matches");
}
