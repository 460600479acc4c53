import type { LogPart } from "../../schemas/entities/task.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { isAbortOf, isProblem, isSystemError, reportUnless } from "../../system/bugs.ts";
import type { ConnectedServer } from "../connection/dialer.ts";
import { hasCode } from "../connection/server-link.ts";
import type { AttemptInfo } from "../workspace/journal.ts";
import { type Cursor, FRAME_BYTES, type Frame, type Spool, type Stream } from "../workspace/spool.ts";
import type { WorkContext } from "./work-context.ts";

const SMALLEST_BATCH = 2 * FRAME_BYTES;
const LARGEST_BATCH = 384 * 1024;
/** Renewals and heartbeats queue behind a batch, so batches are sized to take about this long on the link. */
const BATCH_MS = 150;
const START: Cursor = { position: 0, offset: 0 };

function partsOf(frames: Frame[]): LogPart[] {
  const runs: { stream: Stream; chunks: Buffer[] }[] = [];
  for (const { stream, data } of frames) {
    const last = runs.at(-1);
    if (last?.stream === stream) last.chunks.push(data);
    else if (runs.length < limits.logPartsPerRequest) runs.push({ stream, chunks: [data] });
    else break;
  }
  return runs.map(({ stream, chunks }) => ({ stream, data: Buffer.concat(chunks).toString("base64") }));
}

/** Sends a spool to the server as it grows, one request at a time. */
export class LogShipper {
  /** How many bytes the server has. */
  stored = 0;
  /** Why the server will never get the rest. */
  failure: Problem | undefined;
  readonly #spool: Spool;
  readonly #work: WorkContext;
  readonly #info: AttemptInfo;
  /** The frame that holds the first byte that the server lacks. */
  #cursor = START;
  #skipBacklogAt = Infinity;
  #batchBytes = 4 * SMALLEST_BATCH;
  #quickestMs = Infinity;
  #finished = false;
  #sending: Promise<void> | undefined;

  constructor(spool: Spool, work: WorkContext, info: AttemptInfo) {
    this.#spool = spool;
    this.#work = work;
    this.#info = info;
  }

  /** Resolves once the server has all that is spooled, or will take no more. It never rejects. */
  async flush(): Promise<void> {
    while (!this.#finished && this.stored < this.#spool.length) {
      this.#sending ??= this.#sendBatch();
      await this.#sending;
    }
  }

  /** Like `flush`, for a caller that does not wait. */
  flushInBackground(): void {
    if (!this.#sending) void this.flush();
  }

  /** After this delay, only the last lines of the unsent log are sent. */
  skipBacklogAfter(ms: number): void {
    this.#skipBacklogAt = Math.min(this.#skipBacklogAt, performance.now() + ms);
  }

  async #sendBatch(): Promise<void> {
    const { serverLink, exiting, urgentTransfers } = this.#work;
    try {
      const batch = serverLink.retryUntilAnswered((link) => this.#send(link), { signal: exiting });
      const { offset, capped } = await urgentTransfers.track(batch);
      this.#finished = capped;
      this.#seek(offset);
      // Only a reply proves that the server has nothing past the cursor, so that the rest can be rewritten.
      if (performance.now() >= this.#skipBacklogAt && this.#cursor.offset === offset)
        this.#spool.skipFrom(this.#cursor);
    } catch (error) {
      this.#finished = true;
      reportUnless(error, isProblem, isSystemError, isAbortOf(exiting));
      if (!exiting.aborted && !hasCode(error, "lease_lost", "not_found"))
        this.failure = new Problem(`The rest of the log could not be sent. ${messageOf(error)}`);
    } finally {
      this.#sending = undefined;
    }
  }

  async #send({ connection }: ConnectedServer): Promise<{ offset: number; capped: boolean }> {
    const { task_id, lease_id } = this.#info;
    const size = this.#batchBytes;
    const frames = this.#spool.read(this.#cursor, size);
    const bytes = (frames.at(-1)?.next.position ?? 0) - this.#cursor.position;
    if (frames.length === 0) throw new Error("The spool has been damaged.");
    const sentAt = performance.now();
    this.#batchBytes = SMALLEST_BATCH;
    const parts = partsOf(frames);
    const reply = await connection.request("log", { task_id, lease_id, offset: this.#cursor.offset, parts });
    // The quickest round trip is taken as the latency, and the rest as transfer time.
    const tookMs = performance.now() - sentAt;
    this.#quickestMs = Math.min(this.#quickestMs, tookMs);
    const factor = tookMs - this.#quickestMs > BATCH_MS || tookMs > 10 * BATCH_MS ? 0.5 : bytes > size / 2 ? 2 : 1;
    this.#batchBytes = Math.max(SMALLEST_BATCH, Math.min(LARGEST_BATCH, Math.round(size * factor)));
    return reply;
  }

  #seek(offset: number): void {
    this.stored = offset;
    if (offset < this.#cursor.offset) this.#cursor = START;
    while (this.#cursor.offset < offset) {
      const passed = this.#spool.read(this.#cursor, LARGEST_BATCH).findLast(({ next }) => next.offset <= offset);
      if (!passed) return;
      this.#cursor = passed.next;
    }
  }
}
