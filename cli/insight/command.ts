import { Argument, type Command, Option } from "commander";
import type { FleetKind } from "../../schemas/protocol/topics.ts";
import { type RemoteFlags, remoteCommand } from "../remote/flags.ts";

export interface InspectFlags extends RemoteFlags {
  mermaid?: boolean;
  stately?: boolean;
}

export interface WatchFlags extends RemoteFlags {
  selector?: string;
  existing?: boolean;
}

export function addInsightCommands(program: Command): void {
  remoteCommand(program, "dashboard", "Open the dashboard, with a one-time login link.")
    .option("--no-open", "only print the link")
    .action(async (flags: RemoteFlags & { open: boolean }) => (await import("./dashboard.ts")).dashboard(flags));

  remoteCommand(program, "status", "Count the fleet by state, and say what needs attention.").action(
    async (flags: RemoteFlags) => (await import("./status.ts")).status(flags),
  );

  remoteCommand(program, "inspect <id>", "Explain a host, device or task: its state, what is in its way, its timeline.")
    .addOption(new Option("--mermaid", "print its state machine for Mermaid, with its state lit").conflicts("stately"))
    .option("--stately", "print its state machine as JSON for Stately's editor")
    .action(async (reference: string, flags: InspectFlags) => (await import("./inspect.ts")).inspect(reference, flags));

  remoteCommand(program, "watch", "Print each change in the fleet, until Ctrl-C.")
    .addArgument(new Argument("[kinds...]", "what to follow (default: all)").choices(["hosts", "devices", "tasks"]))
    .option("-l, --selector <selector>", "only those whose labels match")
    .option("--existing", "first print what exists now")
    .action(async (kinds: FleetKind[], flags: WatchFlags) => (await import("./watch.ts")).watch(kinds, flags));
}
