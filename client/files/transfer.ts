import type { PathLike } from "node:fs";
import { isRetryable, messageOf, Problem } from "../../schemas/errors.ts";
import { type FileDigest, PAGE_BYTES, PAGES_PER_REQUEST } from "../../schemas/protocol/pieces.ts";
import { isSystemError, settled } from "../../system/bugs.ts";
import { withHeapRoom } from "../../system/heap-room.ts";
import type { HttpEndpoint } from "../transport/http-endpoint.ts";
import { PieceSession, Stalled } from "./piece-session.ts";

/** The largest piece takes 8 s at 64 kbit/s. Each stall in a row doubles the limit, for links that are slower still. */
const STALL_MS = 30_000;
const LONGEST_STALL_MS = 240_000;
const BATCHES_AT_ONCE = 4;

export interface TransferFile extends FileDigest {
  /** Gets how many of the file's bytes the receiver has, whenever that grows. */
  onProgress?: ((bytes: number) => void) | undefined;
}

export interface TransferOptions {
  /** With none, a key uploads inputs. */
  taskId?: string | undefined;
  signal?: AbortSignal | undefined;
}

/** Calls `attempt` until it resolves, or is not worth calling again. */
export type Retry = (attempt: (server: HttpEndpoint) => Promise<boolean>) => Promise<boolean>;

/** A local disk's error is for the user to fix. Unlike the network's, it does not lead to another try. */
export function onDisk<T>(path: PathLike, work: Promise<T>): Promise<T> {
  return work.catch((cause: unknown) => {
    if (!isSystemError(cause)) throw cause;
    const advice = "Check the path, its permissions and the disk.";
    throw new Problem(`Cannot transfer ${path} (${messageOf(cause)}). ${advice}`, { cause });
  });
}

/** Groups pages into what one request can list: a full page, or many small files. */
export async function* inBatches<Item>(
  pages: AsyncIterable<Item> | Iterable<Item>,
  bytesOf: (page: Item) => number,
): AsyncIterable<Item[]> {
  let batch: Item[] = [];
  let bytes = 0;
  for await (const page of pages) {
    if (batch.length === PAGES_PER_REQUEST || (batch.length > 0 && bytes + bytesOf(page) > PAGE_BYTES)) {
      yield batch;
      [batch, bytes] = [[], 0];
    }
    batch.push(page);
    bytes += bytesOf(page);
    if (bytes < PAGE_BYTES * 0.9) continue;
    yield batch;
    [batch, bytes] = [[], 0];
  }
  if (batch.length > 0) yield batch;
}

/**
 * Works on a few batches at once, and finishes them in order. It starts with one, so that a link which is cut every few
 * seconds carries pieces rather than lists.
 */
export async function pipelined<Batch, Result>(
  session: PieceSession,
  batches: AsyncIterable<Batch>,
  work: (batch: Batch) => Promise<Result>,
  finish: (result: Result) => unknown,
): Promise<void> {
  const running: Promise<Result>[] = [];
  try {
    let room = 1;
    for await (const batch of batches) {
      if (running.length === room) {
        await finish(await (running.shift() as Promise<Result>));
        room = Math.min(BATCHES_AT_ONCE, 2 * room);
      }
      const result = work(batch);
      result.catch((error: unknown) => session.end(error));
      running.push(result);
    }
    while (running.length > 0) await finish(await (running.shift() as Promise<Result>));
  } catch (error) {
    session.end(error);
    await settled(Promise.allSettled(running));
    throw session.signal.reason;
  }
}

/** Files on their way to or from the server. It outlasts any number of failures, so long as it moves between them. */
export abstract class Transfer {
  readonly #options: TransferOptions;
  readonly #reported = new Map<TransferFile, number>();
  #progress = 0;

  constructor(options: TransferOptions) {
    this.#options = options;
  }

  /** `retry` starts afresh after each try that made progress, so its limits count only failures in a row. */
  async run(retry: Retry): Promise<void> {
    let stallMs = STALL_MS;
    const attempt = async (server: HttpEndpoint): Promise<boolean> => {
      const { taskId, signal } = this.#options;
      const session = new PieceSession(server, { taskId, stallMs, signal, requestBytes: this.requestBytes(server) });
      const before = this.#progress;
      try {
        await withHeapRoom(() => this.resume(session));
        return true;
      } catch (error) {
        if (this.#progress > before && isRetryable(error) && !signal?.aborted) return false;
        if (error instanceof Stalled) stallMs = Math.min(LONGEST_STALL_MS, 2 * stallMs);
        throw error;
      } finally {
        session.close();
      }
    };
    while (!(await retry(attempt)));
  }

  /** The most that one request to this server moves. */
  protected abstract requestBytes(server: HttpEndpoint): number;

  /** Goes on from whatever the receiver has. */
  protected abstract resume(session: PieceSession): Promise<void>;

  protected report(file: TransferFile, bytes: number): void {
    const before = this.#reported.get(file);
    if (before === undefined ? bytes === 0 && file.size > 0 : bytes <= before) return;
    this.#reported.set(file, bytes);
    this.#progress++;
    file.onProgress?.(bytes);
  }
}
