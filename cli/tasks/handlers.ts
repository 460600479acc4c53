import { outputsOf } from "../../client/files/outputs.ts";
import { firstPages } from "../../client/first-pages.ts";
import type { Attempt, Controller, Task } from "../../client/index.ts";
import { cancelMatching } from "../../client/tasks/cancel.ts";
import { Problem } from "../../schemas/errors.ts";
import { UsageProblem } from "../exit-codes.ts";
import { confirm, refuseEmptySelector, runBulk } from "../remote/bulk.ts";
import type { RemoteFlags, TargetFlags } from "../remote/flags.ts";
import { withController } from "../remote/requests.ts";
import { type Columns, formatLabels, printDetails, printList, relativeTime } from "../remote/tables.ts";
import { describeFailure } from "../run/outcome.ts";
import { transferReporter } from "../run/progress.ts";
import { counted, escapeControls, print, printJson, printToStderr, waitingFor } from "../terminal.ts";

interface TaskListFlags extends RemoteFlags {
  selector?: string;
  search?: string;
  host?: string;
  device?: string;
  state?: Task["state"][];
  limit: number;
}

function describeState({ state, stopping, cause, waiting, attempts }: Task): string {
  const uploading = attempts.some((attempt) => attempt.uploading) ? "uploading" : undefined;
  const detail = stopping ? "stopping" : (waiting?.reason ?? cause ?? uploading);
  return detail && detail !== state ? `${state} (${detail})` : state;
}

function describeAttempt({ device_id, host_id, outcome, exit_code, late }: Attempt): string {
  const exit = exit_code === null ? "" : `, exit code ${exit_code}`;
  return `${outcome ?? "running"} on ${device_id} of ${host_id}${exit}${late ? `; a late result says ${late.outcome}` : ""}`;
}

function describeTarget({ device_id, selector, roles }: Task): string | null {
  return roles?.map((role) => `${role.name}:${role.device_id ?? role.selector}`).join(" ") ?? device_id ?? selector;
}

const columns: Columns<Task> = {
  TASK: ({ task_id }) => task_id,
  ACTION: ({ action }) => action,
  STATE: describeState,
  EXIT: ({ attempts }) => attempts.at(-1)?.exit_code?.toString(),
  FOR: describeTarget,
  DEVICE: ({ holds, attempts }) => holds ?? attempts.at(-1)?.device_id,
  SUBMITTED: ({ created_at }) => relativeTime(created_at),
};

export function list({ selector, search, host, device, state: states, limit, ...flags }: TaskListFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const onHost = host === undefined ? undefined : await controller.request("hosts/resolve", { reference: host });
    const onDevice =
      device === undefined ? undefined : await controller.request("devices/resolve", { reference: device });
    const filter = { selector, search, states, host_id: onHost?.host_id, device_id: onDevice?.device_id };
    const { items: tasks, cursor } = await firstPages(
      (cursor, limit) => controller.request("tasks/list", { ...filter, limit, cursor }),
      { maxItems: limit },
    );
    printList(flags, tasks, columns, "There are no such tasks. Start one with `muster run`.");
    if (cursor) printToStderr("There are older tasks too. Raise --limit to see them.");
  });
}

export function show(reference: string, flags: RemoteFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const task = await controller.request("tasks/resolve", { reference });
    if (flags.json) return printJson(task);
    const output = task.attempts.at(-1)?.output;
    const facts = {
      Task: task.task_id,
      Action: task.action,
      State: describeState(task),
      Why: task.waiting?.message ?? describeFailure(task),
      For: describeTarget(task),
      Priority: `${task.priority}`,
      Submitter: task.submitter,
      Labels: formatLabels(task.labels),
      Parameters: task.params && JSON.stringify(task.params),
      Inputs: Object.keys(task.files ?? {}).join(", "),
      ...Object.fromEntries(
        task.attempts.map((each) => [`Attempt ${each.attempt}/${task.max_attempts}`, describeAttempt(each)]),
      ),
      Output: output === undefined ? undefined : JSON.stringify(output),
      Files: outputsOf(task)
        .map(({ path }) => path)
        .join(", "),
    };
    printDetails(facts, task.history);
  });
}

export function download(reference: string, flags: RemoteFlags & { out: string }): Promise<void> {
  return withController(flags, async (controller) => {
    const task = await controller.request("tasks/resolve", { reference });
    // A log is as private as the files are, so this refuses those who would otherwise just see none.
    if (!task.params) await controller.request("tasks/logs", { task_id: task.task_id, max_bytes: 1 });
    const saved = await waitingFor(
      `the files of ${task.task_id}`,
      controller.download(task, flags.out, transferReporter()),
    );
    if (flags.json) printJson(saved);
    else if (saved.length === 0) printToStderr(`${task.task_id} is ${task.state}, and has no files.`);
    else for (const path of saved) print(escapeControls(path));
  });
}

/** Only an admin can look keys up, and a runner has no use for any but its own. */
async function keyIdOf(controller: Controller, reference: string): Promise<string> {
  const { key_id, name, role } = await controller.request("keys/self", {});
  if (role === "admin") return (await controller.request("keys/resolve", { reference })).key_id;
  if (reference === name || key_id.startsWith(reference)) return key_id;
  throw new Problem(`Only an admin can cancel another key's tasks. This key is ${name} (${key_id}).`);
}

/** The server finds and cancels the matches itself, since there can be far too many to list. */
export async function cancel(references: string[], { key, ...flags }: TargetFlags & { key?: string }): Promise<void> {
  const action = { operation: "tasks/cancel", columns } as const;
  const { selector } = flags;
  const byFilter = selector !== undefined || key !== undefined;
  if ([references.length > 0, flags.file !== undefined, byFilter].filter(Boolean).length !== 1)
    throw new UsageProblem("Say which to cancel in one way: by id, with --file, or with --selector, --key or both.");
  if (!byFilter) return runBulk(action, references, flags);
  refuseEmptySelector(flags);
  if (key?.trim() === "") throw new UsageProblem("The key is empty. Give its name or id.");

  await withController(flags, async (controller) => {
    const filter = { selector, key_id: key && (await keyIdOf(controller, key)) };
    const { count, examples, cursor } = await controller.request("tasks/cancel-matching", { ...filter, dry_run: true });
    if (count === 0) throw new Problem("No unfinished task that this key can cancel matches. See `muster tasks list`.");
    if (!flags.yes) await confirm(action, examples, count);
    const cancelled = await cancelMatching(controller, { ...filter, cursor });
    if (flags.json) printJson({ cancelled });
    else print(`Cancelled ${counted(cancelled, "task")}.`);
  });
}
