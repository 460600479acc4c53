import { randomUUID } from "node:crypto";
import { type FileHandle, open, rename, rm } from "node:fs/promises";
import { MOST_CONSOLES } from "../../schemas/entities/stored-console.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { isSystemError } from "../../system/bugs.ts";
import type { RetryOptions } from "../transport/retry.ts";

export interface LogApi {
  logs(taskId: string, options: RetryOptions): AsyncIterable<{ console?: string; data: Buffer }>;
}

/** Saves each console in a reservation's log where `pathFor` says. The files appear only once all are complete. */
export async function saveConsoles(
  controller: LogApi,
  taskId: string,
  pathFor: (port: string) => Promise<string>,
  options: RetryOptions,
): Promise<string[]> {
  const files = new Map<string, { path: string; partial: string; handle: FileHandle }>();
  try {
    for await (const { console: port, data } of controller.logs(taskId, options)) {
      if (port === undefined) continue;
      if (!files.has(port) && files.size < MOST_CONSOLES) {
        const path = await pathFor(port);
        const partial = `${path}.${randomUUID()}.part`;
        files.set(port, { path, partial, handle: await open(partial, "wx") });
      }
      await files.get(port)?.handle.appendFile(data);
    }
    options.signal?.throwIfAborted();
    for (const { path, partial, handle } of files.values()) {
      await handle.close();
      await rename(partial, path);
    }
    return [...files.values()].map(({ path }) => path);
  } catch (cause) {
    for (const { partial, handle } of files.values()) await handle.close().finally(() => rm(partial, { force: true }));
    if (!isSystemError(cause)) throw cause;
    throw new Problem(`Cannot save the console of ${taskId} (${messageOf(cause)}). Choose another folder.`, { cause });
  }
}
