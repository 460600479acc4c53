import { LRUCache } from "lru-cache";
import type { Collection } from "mongodb";
import type { LogPart } from "../../schemas/entities/task.ts";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import { limits } from "../../schemas/limits.ts";
import type { ResultOf, ValidRequest } from "../../schemas/operations/index.ts";
import { KeyedListeners } from "../../system/keyed-listeners.ts";
import { isRunning, shownState, uploadInProgress, type WorkRecord } from "../model/work.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";
import type { Hold } from "../storage/audience.ts";
import type { Database } from "../storage/database.ts";
import type { DiskSpace } from "../storage/disk-space.ts";
import { FileSpace, type LogCharge } from "../storage/file-space.ts";
import { KeyedQueue } from "../storage/keyed-queue.ts";
import { fromWire, lineEnds, mark, type StoredPart, slice, toCompressedWire, toWire } from "./log-parts.ts";

const READ_BYTES = 1024 * 1024;
const READ_CHUNKS = 2000;
/** A log of tiny parts is many times its own size on the wire. */
const READ_PARTS = 10_000;
const ATTEMPTS_REMEMBERED = 100_000;
/** A log is counted in whole blocks, so that a short log or a short append costs no second write. */
const CHARGE_BYTES = 4096;
/** The start of a log is stored even past its key's share, since it often tells why a task failed. */
const GUARANTEED_BYTES = 64 * 1024;
/** How far back an earlier attempt's unfinished lines are looked for. */
const LAST_CHUNKS = 8;

/** The id is `task:attempt:offset`, padded, so one range of it is one log in order, and a repeat is refused. */
export interface LogChunk {
  _id: string;
  end: number;
  parts: StoredPart[];
  charge?: LogCharge;
}

type LogPage = ResultOf<"controller", "tasks/logs">;
type PageFormat = Pick<ValidRequest<"controller", "tasks/logs">, "max_bytes" | "compress">;

function chunkId(taskId: string, attempt: number, offset: number): string {
  return `${taskId}:${`${attempt}`.padStart(3, "0")}:${`${offset}`.padStart(16, "0")}`;
}

/** Each attempt's output, as one run of bytes with no gap and no repeat. */
export class Logs {
  readonly collection: Collection<LogChunk>;
  readonly #database: Database;
  readonly #space: FileSpace;
  readonly #tasks: OpenTasks;
  readonly #retentionMs: number;
  readonly #ends = new LRUCache<string, number>({ max: ATTEMPTS_REMEMBERED });
  readonly #appends = new KeyedQueue();
  readonly #readers = new KeyedListeners<WorkRecord | undefined>();
  #followOthers: (() => Hold) | undefined;

  constructor(
    database: Database,
    disk: DiskSpace,
    collection: Collection<LogChunk>,
    tasks: OpenTasks,
    retentionMs: number,
  ) {
    this.#database = database;
    this.#space = new FileSpace(database.longRunning, disk);
    this.collection = collection;
    this.#tasks = tasks;
    this.#retentionMs = retentionMs;
    tasks.onChange((task, before) => {
      if (task.state === before?.state && task.upload_expires_at === before.upload_expires_at) return;
      this.wakeReaders(task._id, task);
      if (before && isRunning(before) && !isRunning(task))
        this.#ends.delete(chunkId(task._id, before.attempts.length, 0));
    });
  }

  append(taskId: string, attempt: number, offset: number, sent: LogPart[]): Promise<ResultOf<"host", "log">> {
    const key = chunkId(taskId, attempt, 0);
    return this.#appends.run(key, async () => {
      const parts = fromWire(sent);
      // The first bytes need no read: if they are a repeat, their write is refused.
      const opens = offset === 0 && parts[0]?.data.length;
      let stored = this.#ends.get(key) ?? (opens ? 0 : await this.#storedEnd(taskId, attempt));
      // If the write fails, what is stored has to be read again.
      this.#ends.delete(key);
      while (offset <= stored && stored <= limits.logBytes) {
        const { kept, end } = slice(parts, offset, stored, limits.logBytes);
        if (end <= stored) break;
        if (end > limits.logBytes) kept.push(mark(`\nThe log stops here, at its limit of ${limits.logBytes} bytes.`));
        const chunk = { _id: chunkId(taskId, attempt, stored), end: Math.min(end, limits.logBytes + 1), parts: kept };
        stored = (await this.#store(taskId, stored, chunk)) ? chunk.end : await this.#storedEnd(taskId, attempt);
        this.wakeReaders(taskId);
      }
      this.#ends.set(key, stored);
      return { offset: stored, capped: stored > limits.logBytes };
    });
  }

  /** Resolves with false if the chunk was stored already. */
  async #store(taskId: string, start: number, chunk: LogChunk): Promise<boolean> {
    const bytes = (Math.floor(chunk.end / CHARGE_BYTES) - Math.floor(start / CHARGE_BYTES)) * CHARGE_BYTES;
    const charge = bytes > 0 ? { payer: (await this.#tasks.get(taskId)).submitter, bytes } : undefined;
    if (charge && start >= GUARANTEED_BYTES) await this.#space.requireShareForLog(charge);
    const insert = async (): Promise<boolean> =>
      (await this.#database.insert(this.collection, { ...chunk, ...(charge && { charge }) })) === "written";
    return this.#space.spendOnLog(chunk.end - start, charge, insert);
  }

  /** Removes the log of one attempt, given the id of its first remaining chunk, and gives its key the space back. */
  async remove(firstId: string): Promise<void> {
    const [taskId = "", attempt] = firstId.split(":");
    const head = chunkId(taskId, Number(attempt), 0);
    const range = { _id: { $gte: head, $lt: chunkId(taskId, Number(attempt) + 1, 0) } };
    const [charge] = await this.#space.chargesOfLogs(range);
    // Several servers may sweep at once. The one that removes the first chunk saw them all.
    if (charge && (await this.collection.deleteOne({ _id: head })).deletedCount > 0)
      await this.#space.refund(charge.payer, charge.bytes);
    await this.collection.deleteMany(range);
  }

  /**
   * The log after the cursor, and the task as it was just before. With nothing new, it waits for output, a change of
   * state or uploads, or the timeout.
   */
  async read(
    taskId: string,
    cursor: string,
    waitMs: number,
    format: PageFormat = {},
  ): Promise<{ page: LogPage; task: WorkRecord }> {
    const look = async (known?: WorkRecord): Promise<{ page: LogPage; task: WorkRecord }> => {
      const task = known ?? (await this.#tasks.get(taskId));
      return { page: await this.#readNow(task, cursor, format), task };
    };
    let wake = (_changed?: WorkRecord): void => {};
    const woken = new Promise<WorkRecord | undefined>((resolve) => {
      wake = resolve;
    });
    const stopListening = this.#readers.add(taskId, wake);
    const following = waitMs > 0 ? this.#followOthers?.() : undefined;
    const timer = setTimeout(wake, waitMs).unref();
    try {
      const found = await look();
      if (found.page.done || found.page.parts.length > 0 || waitMs === 0) return found;
      const changed = await woken;
      // An ended task has left the cache, so this saves a read. An open one may have changed again.
      return await look(changed && isFinal(changed.state) ? changed : undefined);
    } finally {
      clearTimeout(timer);
      stopListening();
      following?.release();
    }
  }

  /** The task must have been read first: a host sends all of its log before the result that ends its uploads. */
  async #readNow(task: WorkRecord, cursor: string, format: PageFormat): Promise<LogPage> {
    const { _id: id, attempts, ended_at } = task;
    const state = shownState(task.state);
    const [first, start] = cursor.split("_").map(Number) as [number, number];
    const uploading = attempts.map(uploadInProgress).find(Boolean);
    const ended = isFinal(state) && !uploading;
    // A later attempt's log waits for the end of an earlier one's.
    const last =
      attempts.findIndex((each, index) => index + 1 >= first && uploadInProgress(each)) + 1 || attempts.length;
    for (let attempt = first, offset = start; attempt <= last; attempt++, offset = 0) {
      const limit = offset + Math.min(READ_BYTES, format.max_bytes ?? Infinity);
      const { found, end, full } = await this.#readRange(id, attempt, offset, limit);
      if (end === offset) continue;
      const heading =
        attempt > 1 && offset === 0
          ? [
              ...(await this.#lineEndsBefore(id, attempt)),
              mark(`Attempt ${attempt}, on ${attempts[attempt - 1]?.device_id}`),
            ]
          : [];
      const more = full || attempt < attempts.length;
      const all = [...heading, ...found];
      const parts = format.compress ? await toCompressedWire(all) : all.map(toWire);
      return { parts, cursor: `${attempt}_${end}`, state, uploading, ...(more && { more }), done: ended && !more };
    }
    const expired = start === 0 && ended_at && Date.now() - ended_at.getTime() > this.#retentionMs;
    const parts = expired ? [toWire(mark("The server no longer keeps this task's log and files."))] : [];
    return { parts, cursor, state, uploading, done: ended };
  }

  /** An attempt's bytes from `offset` up to `limit`, or fewer if they are in very many parts. */
  async #readRange(
    taskId: string,
    attempt: number,
    offset: number,
    limit: number,
  ): Promise<{ found: StoredPart[]; end: number; full: boolean }> {
    const at = (position: number): string => chunkId(taskId, attempt, position);
    // The chunk that holds `offset` may start before it.
    const before = { _id: { $gte: at(0), $lte: at(offset) } };
    const first = offset > 0 && (await this.collection.findOne(before, { sort: { _id: -1 }, projection: { end: 1 } }));
    const range = { $gte: first && first.end > offset ? first._id : at(offset), $lt: at(limit) };
    const options = { sort: { _id: 1 }, limit: READ_CHUNKS, batchSize: READ_CHUNKS, promoteBuffers: true } as const;
    const found: StoredPart[] = [];
    let [chunks, end] = [0, offset];
    for await (const chunk of this.collection.find({ _id: range }, options)) {
      const start = Number(chunk._id.split(":")[2]);
      // It was stored between the two reads, after one that holds `offset`.
      if (start > end) return { found, end, full: true };
      chunks++;
      end = Math.min(chunk.end, limit);
      // The notice that ends a full log takes only one byte of its offsets.
      const { kept } = slice(chunk.parts, start, offset, chunk.end > limit ? limit : Infinity);
      if (found.push(...kept) >= READ_PARTS) break;
    }
    return { found, end, full: end === limit || chunks === READ_CHUNKS || found.length >= READ_PARTS };
  }

  /** What keeps an attempt's output from joining the last line of the attempt before it. */
  async #lineEndsBefore(taskId: string, attempt: number): Promise<StoredPart[]> {
    const range = { $gte: chunkId(taskId, 1, 0), $lt: chunkId(taskId, attempt, 0) };
    const options = { sort: { _id: -1 }, limit: LAST_CHUNKS, promoteBuffers: true } as const;
    const chunks = await this.collection.find({ _id: range }, options).toArray();
    const previous = chunks.filter(({ _id }) => _id.split(":")[1] === chunks[0]?._id.split(":")[1]);
    return lineEnds(previous.toReversed().flatMap(({ parts }) => parts));
  }

  async #storedEnd(taskId: string, attempt: number): Promise<number> {
    const range = { $gte: chunkId(taskId, attempt, 0), $lt: chunkId(taskId, attempt + 1, 0) };
    return (await this.collection.findOne({ _id: range }, { sort: { _id: -1 }, projection: { end: 1 } }))?.end ?? 0;
  }

  wakeReaders(taskId: string, changed?: WorkRecord): void {
    this.#readers.notify(taskId, changed);
  }

  wakeAllReaders(): void {
    for (const taskId of this.#readers.keys()) this.wakeReaders(taskId);
  }

  /** A reader that waits holds the stream of what other servers append. */
  followOthersWith(hold: () => Hold): void {
    this.#followOthers = hold;
  }
}
