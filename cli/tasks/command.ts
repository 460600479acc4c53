import { type Command, Option } from "commander";
import type { TaskState } from "../../schemas/entities/task.ts";
import { wholeNumber } from "../options.ts";
import { type RemoteFlags, remoteCommand } from "../remote/flags.ts";

export interface TaskListFlags extends RemoteFlags {
  selector?: string;
  host?: string;
  device?: string;
  state?: TaskState[];
  limit: number;
}

export function addTasksCommand(program: Command): void {
  const tasks = program.command("tasks").alias("task").description("See and manage work.");
  const actions = (): Promise<typeof import("./actions.ts")> => import("./actions.ts");
  const states: TaskState[] = ["queued", "offered", "running", "succeeded", "failed", "cancelled", "lost"];

  remoteCommand(tasks, "list", "List tasks, newest first, with why each queued one waits.")
    .option("-l, --selector <selector>", "only those whose own labels or pool match")
    .option("--host <host>", "only those that have run on this host")
    .option("--device <device>", "only those that have run on this device")
    .addOption(new Option("--state <states...>", "only those in these states").choices(states))
    .option("--limit <number>", "how many to show", wholeNumber(1, 1e9), 50)
    .action(async (flags: TaskListFlags) => (await actions()).list(flags));

  remoteCommand(tasks, "show <task>", "Show a task, by id or the start of it.").action(
    async (reference: string, flags: RemoteFlags) => (await actions()).show(reference, flags),
  );

  remoteCommand(tasks, "logs <task>", "Print a task's output.")
    .option("-f, --follow", "go on until the task ends")
    .action(async (reference: string, flags: RemoteFlags & { follow?: boolean }) =>
      (await actions()).logs(reference, flags),
    );

  remoteCommand(tasks, "download <task>", "Save the files that a task produced.")
    .requiredOption("--out <folder>", "where to save them")
    .action(async (reference: string, flags: RemoteFlags & { out: string }) =>
      (await actions()).download(reference, flags),
    );

  remoteCommand(tasks, "cancel <tasks...>", "End tasks. One that runs is stopped, and its device is freed.").action(
    async (references: string[], flags: RemoteFlags) => (await actions()).cancel(references, flags),
  );
}
