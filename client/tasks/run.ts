import { randomUUID } from "node:crypto";
import type { InputFile, Task, TaskState, Waiting } from "../../schemas/entities/task.ts";
import { onAbort } from "../../system/async.ts";
import { ignoring, isProblem } from "../../system/bugs.ts";
import type { FileApi, FileOptions } from "../files/task-files.ts";
import type { Request } from "../transport/controller-api.ts";
import { RETRY_FOR_MS } from "../transport/retry.ts";
import { type Output, readLog } from "./logs.ts";

export const CLIENT_LEASE_MS = 45_000;

/** A submission whose files may be given by their paths. */
export interface Job extends Omit<Request<"tasks/submit">, "files"> {
  files?: Record<string, string | InputFile>;
}

export interface RunOptions extends Pick<FileOptions, "onProgress" | "onRetry" | "onUploading"> {
  /** Cancels the task. `run` still waits for it to end. */
  signal?: AbortSignal | undefined;
  onSubmitted?: (task: Task) => void;
  /** Called whenever the reason changes. */
  onWaiting?: (waiting: Waiting) => void;
  /** The next output is held back until what this returns has settled. */
  onOutput?: (output: Output) => unknown;
}

export async function uploadAll(
  controller: FileApi,
  files: Job["files"] = {},
  options?: FileOptions,
): Promise<Record<string, InputFile>> {
  const uploaded: [string, InputFile][] = [];
  for (const [name, file] of Object.entries(files)) {
    const { uploadInput } = await import("../files/task-files.ts");
    uploaded.push([name, typeof file === "string" ? await uploadInput(controller, file, options) : file]);
  }
  return Object.fromEntries(uploaded);
}

/** Uploads a job's files and submits it exactly once, however often the request has to be sent. */
export async function submitJob(controller: FileApi, job: Job, options: FileOptions = {}): Promise<Task> {
  const files = await uploadAll(controller, job.files, options);
  options.signal?.throwIfAborted();
  const fields = { ...job, files, idempotency_key: job.idempotency_key ?? randomUUID() };
  return controller.request("tasks/submit", fields, { retryMs: RETRY_FOR_MS, ...options });
}

/** Renews a task's client lease until the function that this returns is called. */
export function keepAlive(controller: FileApi, taskId: string, leaseMs: number, atOnce = false): () => void {
  // The next renewal makes up for a failed one, and the server extends leases after its own outages.
  const renew = (): void => void controller.request("tasks/keepalive", { task_id: taskId }).catch(ignoring(isProblem));
  if (atOnce) renew();
  const timer = setInterval(renew, leaseMs / 4);
  return () => clearInterval(timer);
}

export async function runJob(controller: FileApi, job: Job, options: RunOptions = {}): Promise<Task> {
  const { signal, onRetry, onProgress, onSubmitted, onWaiting, onOutput, onUploading } = options;
  const leaseMs = job.client_lease_ms ?? CLIENT_LEASE_MS;
  const submitted = await submitJob(controller, { ...job, client_lease_ms: leaseMs }, { signal, onRetry, onProgress });
  const { task_id } = submitted;
  const retryForever = { retryMs: Infinity, onRetry };
  const finished = new AbortController();
  const cancel = (): void =>
    void controller
      .request("tasks/cancel", { task_id }, { retryMs: Infinity, signal: finished.signal })
      .catch(ignoring(isProblem));

  let reason: Waiting["reason"] | undefined;
  async function onState(state: TaskState): Promise<void> {
    if (state !== "queued" || !onWaiting) return;
    const { waiting } = await controller.request("tasks/get", { task_id }, retryForever);
    if (waiting && waiting.reason !== reason) onWaiting(waiting);
    reason = waiting?.reason;
  }

  // An idempotency key can find a task whose last client died a while ago, and whose lease is nearly over.
  const stopKeepingAlive = keepAlive(controller, task_id, leaseMs, job.idempotency_key !== undefined);
  const stopListening = signal && onAbort(signal, cancel);
  try {
    onSubmitted?.(submitted);
    let ended: Task | undefined;
    const onEnded = (task: Task): void => {
      ended = task;
    };
    for await (const output of readLog(controller, task_id, { follow: true, onState, onEnded, onUploading, onRetry }))
      await onOutput?.(output);
    return ended ?? (await controller.request("tasks/get", { task_id }, retryForever));
  } finally {
    finished.abort();
    stopKeepingAlive();
    stopListening?.();
  }
}
