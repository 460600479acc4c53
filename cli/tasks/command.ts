import { type Command, Option } from "commander";
import type { TaskState } from "../../schemas/entities/task.ts";
import { lazy, wholeNumber } from "../options.ts";
import { remoteCommand, targetedCommand } from "../remote/flags.ts";

export function addTasksCommand(program: Command): void {
  const tasks = program.command("tasks").alias("task").description("See and manage work.");
  const actions = (): Promise<typeof import("./handlers.ts")> => import("./handlers.ts");
  const states: TaskState[] = ["queued", "offered", "running", "succeeded", "failed", "cancelled", "lost"];

  remoteCommand(tasks, "list", "List tasks, newest first, with why each queued one waits.")
    .option("-l, --selector <selector>", "only those whose own labels, pool or target match")
    .option("--search <words>", "only those with every word in their id, action, target, labels, device, host or key")
    .option("--host <host>", "only those that have run on this host")
    .option("--device <device>", "only those that have run on this device")
    .addOption(new Option("--state <states...>", "only those in these states").choices(states))
    .option("--limit <number>", "how many to show", wholeNumber(1, 1e9), 50)
    .action(lazy(async () => (await actions()).list));

  remoteCommand(tasks, "show <task>", "Show a task, by id or the start of it.").action(
    lazy(async () => (await actions()).show),
  );

  remoteCommand(tasks, "logs <task>", "Print a task's output, or a reservation's consoles.")
    .option("-f, --follow", "go on until the task ends")
    .action(lazy(async () => (await import("./logs.ts")).logs));

  remoteCommand(tasks, "download <task>", "Save the files that a task produced, or a reservation's consoles.")
    .requiredOption("--out <folder>", "where to save them")
    .action(lazy(async () => (await actions()).download));

  targetedCommand(tasks, "cancel [tasks...]", "End tasks. One that runs is stopped, and its device is freed.")
    .option("--key <key>", "act on all that this key submitted, by its name or id")
    .action(lazy(async () => (await actions()).cancel));
}
