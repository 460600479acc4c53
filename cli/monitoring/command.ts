import { Argument, type Command, Option } from "commander";
import { lazy } from "../options.ts";
import { remoteCommand } from "../remote/flags.ts";

export function addMonitoringCommands(program: Command): void {
  remoteCommand(program, "dashboard", "Open the dashboard, with a one-time login link.")
    .option("--no-open", "only print the link")
    .action(lazy(async () => (await import("./dashboard.ts")).dashboard));

  remoteCommand(program, "status", "Count the fleet by state, and say what needs attention.").action(
    lazy(async () => (await import("./status.ts")).status),
  );

  remoteCommand(program, "inspect <id>", "Explain a host, device or task: its state, what is in its way, its timeline.")
    .addOption(new Option("--mermaid", "print its state machine for Mermaid, with its state lit").conflicts("stately"))
    .option("--stately", "print its state machine as JSON for Stately's editor")
    .action(lazy(async () => (await import("./inspect.ts")).inspect));

  remoteCommand(program, "watch", "Print each change in the fleet, until Ctrl-C.")
    .addArgument(new Argument("[kinds...]", "what to follow (default: all)").choices(["hosts", "devices", "tasks"]))
    .option("-l, --selector <selector>", "only those whose labels match")
    .option("--existing", "first print what exists now")
    .action(lazy(async () => (await import("./watch.ts")).watch));
}
