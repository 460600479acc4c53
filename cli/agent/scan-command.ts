import type { Command } from "commander";
import { setting } from "../options.ts";

export interface ScanFlags {
  stateDir: string;
  config?: string;
  json?: boolean;
}

/** Call this once `agentCommand` has its own options, since `scan` shares two of them. */
export function addScanCommand(agentCommand: Command): void {
  const scan = agentCommand
    .command("scan")
    .description("Show what is attached, and the identity that each device gets. It needs no server.");
  for (const option of agentCommand.options) {
    if (option.long === "--state-dir" || option.long === "--config") scan.addOption(option);
  }
  scan
    .addOption(setting("--json", "print the findings as JSON"))
    .action(async (flags: ScanFlags) => (await import("./scan.ts")).scan(flags));
}
