import type { Command } from "commander";
import { type RemoteFlags, remoteCommand } from "../remote/flags.ts";

export function addInsightCommands(program: Command): void {
  remoteCommand(program, "dashboard", "Open the dashboard, with a one-time login link.")
    .option("--no-open", "only print the link")
    .action(async (flags: RemoteFlags & { open: boolean }) => (await import("./dashboard.ts")).dashboard(flags));
}
