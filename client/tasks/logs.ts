import type { LogPart, Task, TaskState } from "../../schemas/entities/task.ts";
import { Problem } from "../../schemas/errors.ts";
import { never } from "../../system/async.ts";
import { settled } from "../../system/bugs.ts";
import { unpack } from "../../system/compression.ts";
import { FlowWindow } from "../../system/flow-window.ts";
import type { FileOptions } from "../files/task-files.ts";
import type { ControllerApi, Result } from "../transport/controller-api.ts";
import { type RetryOptions, retrying } from "../transport/retry.ts";

const WAIT_MS = 20_000;
/** Most tasks start within this time. Only those that do not are reported as waiting. */
const FIRST_WAIT_MS = 500;
const FIRST_CURSOR = "1_0";
const SMALLEST_PAGE_BYTES = 8 * 1024;
const LARGEST_PAGE_BYTES = 512 * 1024;

export interface Output {
  stream: LogPart["stream"];
  /** For a stored console of a reservation: its port. The lines begin with their times. */
  console?: string;
  data: Buffer;
}

export interface LogOptions extends Omit<RetryOptions, "retryMs">, Pick<FileOptions, "onUploading"> {
  follow?: boolean | undefined;
  /** Gets the task's state each time the server is asked: when it changes, and now and then meanwhile. */
  onState?: (state: TaskState) => unknown;
  /** Gets the ended task with the last page, which saves asking for it. A server of 0.1.0 does not send it. */
  onEnded?: (task: Task) => void;
}

type LogPage = Result<"tasks/logs"> & { outputs: Output[] };

interface Asked {
  page: Promise<LogPage>;
  /** The cursor that follows if the page is full. */
  cursorIfFull: string;
}

function outputOf({ stream, console, data, encoding }: LogPart): Output {
  const bytes = Buffer.from(data, "base64");
  const inflated = encoding ? unpack({ data: bytes, deflated: true }, LARGEST_PAGE_BYTES) : bytes;
  if (!inflated) throw new Problem("The server sent a damaged part of the log. Try again.");
  return { stream, ...(console && { console }), data: inflated };
}

/**
 * The cursor makes this exact across reconnects. Pages are sized to the link, so that they never hold up a renewal.
 * While there is a backlog, one is fetched ahead of the reader, which keeps the link full.
 */
export async function* readLog(
  controller: ControllerApi,
  taskId: string,
  { follow, onState, onEnded, onUploading, ...retry }: LogOptions = {},
): AsyncGenerator<Output> {
  const window = new FlowWindow(SMALLEST_PAGE_BYTES, LARGEST_PAGE_BYTES);
  let cursor: string | undefined;
  let backlog: { ahead?: Asked | undefined } | undefined;

  async function ask(from: string, wait_ms: number): Promise<Asked> {
    const slot = await window.acquire(never());
    const fields = {
      task_id: taskId,
      cursor: from,
      wait_ms,
      max_bytes: slot.bytes,
      compress: true,
      with_task: !!onEnded,
    };
    const request = async (): Promise<LogPage> => {
      const reply = await controller.request("tasks/logs", fields, follow ? { signal: retry.signal } : retry);
      return { ...reply, outputs: reply.parts.map(outputOf) };
    };
    const page = slot.use(({ outputs }) => outputs.reduce((sum, { data }) => sum + data.length, 0), request);
    void settled(page);
    const [attempt, offset] = from.split("_");
    return { page, cursorIfFull: `${attempt}_${Number(offset) + slot.bytes}` };
  }

  async function nextPage(): Promise<LogPage> {
    const behind = backlog;
    backlog = undefined;
    const waitMs = follow ? (cursor ? WAIT_MS : FIRST_WAIT_MS) : 0;
    const asked = behind?.ahead ?? (await ask(cursor ?? FIRST_CURSOR, behind ? 0 : waitMs));
    const ahead = behind && (await ask(asked.cursorIfFull, 0));
    const page = await asked.page;
    if (page.cursor === asked.cursorIfFull) backlog = { ahead };
    return page;
  }

  while (!retry.signal?.aborted) {
    const page = await (follow ? retrying(nextPage, { ...retry, retryMs: Infinity }) : nextPage());
    await onState?.(page.state);
    yield* page.outputs;
    if (page.uploading) onUploading?.(page.uploading, page.state);
    if (page.task) onEnded?.(page.task);
    if (page.done || (!follow && !page.more)) return;
    cursor = page.cursor;
  }
}
