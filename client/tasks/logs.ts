import type { LogPart, TaskState } from "../../schemas/entities/task.ts";
import type { FileOptions } from "../files/task-files.ts";
import type { ControllerApi } from "../transport/controller-api.ts";
import type { RetryOptions } from "../transport/retry.ts";

const WAIT_MS = 20_000;
/** Most tasks start within this time. Only those that do not are reported as waiting. */
const FIRST_WAIT_MS = 500;

export interface Output {
  stream: LogPart["stream"];
  data: Buffer;
}

export interface LogOptions extends Omit<RetryOptions, "retryMs">, Pick<FileOptions, "onUploading"> {
  follow?: boolean | undefined;
  /** Gets the task's state each time the server is asked: when it changes, and now and then meanwhile. */
  onState?: (state: TaskState) => unknown;
}

/** The cursor makes this exact across reconnects, and nothing is fetched before the reader is ready for it. */
export async function* readLog(
  controller: ControllerApi,
  taskId: string,
  { follow, onState, onUploading, ...retry }: LogOptions = {},
): AsyncGenerator<Output> {
  let cursor: string | undefined;
  while (!retry.signal?.aborted) {
    const wait_ms = follow ? (cursor ? WAIT_MS : FIRST_WAIT_MS) : 0;
    const retryMs = follow ? Infinity : 0;
    const page = await controller.request("tasks/logs", { task_id: taskId, cursor, wait_ms }, { ...retry, retryMs });
    await onState?.(page.state);
    for (const { stream, data } of page.parts) yield { stream, data: Buffer.from(data, "base64") };
    if (page.uploading) onUploading?.(page.uploading, page.state);
    if (page.done || (!follow && page.parts.length === 0)) return;
    cursor = page.cursor;
  }
}
