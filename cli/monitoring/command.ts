import { Argument, type Command, InvalidArgumentError, Option } from "commander";
import { limits } from "../../schemas/limits.ts";
import { duration, lazy } from "../options.ts";
import { remoteCommand } from "../remote/flags.ts";

function period(text: string): number {
  if (duration(text) > limits.longestTaskMs) throw new InvalidArgumentError("Give at most 365d.");
  return duration(text);
}

export function addMonitoringCommands(program: Command): void {
  remoteCommand(program, "dashboard", "Open the dashboard, with a one-time login link.")
    .option("--no-open", "only print the link")
    .action(lazy(async () => (await import("./dashboard.ts")).dashboard));

  remoteCommand(program, "status", "Count the fleet by state, and say what needs attention.").action(
    lazy(async () => (await import("./status.ts")).status),
  );

  remoteCommand(program, "stats", "Count runs, failures and lab faults, with utilisation and queue wait.")
    .addOption(
      new Option("--by <what>", "what each row is").choices(["device", "pool", "action", "key"]).default("device"),
    )
    .addOption(new Option("--since <time>", "how far back to count").argParser(period).default(duration("7d"), "7d"))
    .option("-l, --selector <selector>", "only the runs on devices whose labels match")
    .action(lazy(async () => (await import("./stats.ts")).stats));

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
