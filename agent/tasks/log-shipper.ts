import type { LogPart } from "../../schemas/entities/task.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { ResultOf } from "../../schemas/operations/index.ts";
import { never } from "../../system/async.ts";
import { isAbortOf, isProblem, isSystemError, reportUnless, settled } from "../../system/bugs.ts";
import { FlowWindow } from "../../system/flow-window.ts";
import type { ConnectedServer } from "../connection/dialer.ts";
import { hasCode } from "../connection/server-link.ts";
import type { AttemptInfo } from "../workspace/journal.ts";
import type { Source } from "../workspace/log-tail.ts";
import { type Cursor, FRAME_BYTES, type Frame, type Spool } from "../workspace/spool.ts";
import type { WorkContext } from "./work-context.ts";

const SMALLEST_BATCH = 2 * FRAME_BYTES;
const LARGEST_BATCH = 256 * 1024;
/** A board may chatter for days, and each request is a write to the database. */
const CONSOLE_DELAY_MS = 500;
const START: Cursor = { position: 0, offset: 0 };

interface Batch {
  from: Cursor;
  to: Cursor;
  reply: Promise<ResultOf<"host", "log">>;
}

/** As many of the frames as one request can hold, and where those end. */
async function partsOf(frames: Frame[]): Promise<{ parts: LogPart[]; to: Cursor }> {
  const runs: (Source & { chunks: Buffer[] })[] = [];
  let to: Cursor | undefined;
  for (const { stream, console, data, next } of frames) {
    const last = runs.at(-1);
    if (last?.stream === stream && last.console === console) last.chunks.push(data);
    else if (runs.length < limits.logPartsPerRequest) runs.push({ stream, console, chunks: [data] });
    else break;
    to = next;
  }
  if (!to) throw new Error("The spool has been damaged.");
  const { packLogPart } = await import("../../system/compression.ts");
  return { parts: await Promise.all(runs.map((run) => packLogPart(run, Buffer.concat(run.chunks)))), to };
}

/** Sends a spool to the server as it grows. Renewals and heartbeats queue behind it, so batches are sized to the link. */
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
  readonly #window = new FlowWindow(SMALLEST_BATCH, LARGEST_BATCH);
  #finished = false;
  /** How much of the spool is to be sent now. */
  #due = 0;
  #delayed: NodeJS.Timeout | undefined;
  #sending: Promise<void> | undefined;

  constructor(spool: Spool, work: WorkContext, info: AttemptInfo) {
    this.#spool = spool;
    this.#work = work;
    this.#info = info;
  }

  /** Resolves once the server has all that is spooled, or will take no more. It never rejects. */
  async flush(): Promise<void> {
    this.#makeDue();
    while (!this.#finished && this.stored < Math.min(this.#due, this.#spool.length)) {
      this.#sending ??= this.#sendPersistently();
      await this.#sending;
    }
  }

  /** Like `flush`, for a caller that does not wait. A console's output is gathered for a moment first. */
  flushInBackground({ console }: Partial<Source> = {}): void {
    if (console) this.#delayed ??= setTimeout(() => this.flushInBackground(), CONSOLE_DELAY_MS).unref();
    else if (this.#sending) this.#makeDue();
    else void this.flush();
  }

  /** After this delay, only the last lines of the unsent log are sent. */
  skipBacklogAfter(ms: number): void {
    this.#skipBacklogAt = Math.min(this.#skipBacklogAt, performance.now() + ms);
  }

  #makeDue(): void {
    clearTimeout(this.#delayed);
    this.#delayed = undefined;
    this.#due = this.#spool.length;
  }

  async #sendPersistently(): Promise<void> {
    const { serverLink, exiting, urgentTransfers } = this.#work;
    try {
      const sent = serverLink.retryUntilAnswered((link) => this.#sendBacklog(link), { signal: exiting });
      await urgentTransfers.track(sent);
      // Only a reply proves that the server has nothing past the cursor, so that the rest can be rewritten.
      if (performance.now() >= this.#skipBacklogAt && this.#cursor.offset === this.stored) {
        this.#spool.skipFrom(this.#cursor);
        this.#makeDue();
      }
    } catch (error) {
      this.#finished = true;
      reportUnless(error, isProblem, isSystemError, isAbortOf(exiting));
      if (!exiting.aborted && !hasCode(error, "lease_lost", "not_found"))
        this.failure = new Problem(`The rest of the log could not be sent. ${messageOf(error)}`);
    } finally {
      this.#sending = undefined;
    }
  }

  /** While there is a backlog, each batch follows the last without waiting for its reply, which keeps the link full. */
  async #sendBacklog(link: ConnectedServer): Promise<void> {
    for (let batch: Batch | undefined = await this.#send(link, this.#cursor); batch; ) {
      const inStep: boolean =
        this.stored === batch.from.offset && !this.#finished && performance.now() < this.#skipBacklogAt;
      const backlog: boolean = inStep && this.#spool.length - batch.to.offset >= SMALLEST_BATCH;
      const following: Batch | undefined = backlog ? await this.#send(link, batch.to) : undefined;
      const { offset, capped } = await batch.reply;
      this.#finished = capped;
      this.#seek(offset);
      batch = following;
    }
  }

  async #send({ connection }: ConnectedServer, from: Cursor): Promise<Batch> {
    const { task_id, lease_id } = this.#info;
    const slot = await this.#window.acquire(never());
    const { parts, to } = await partsOf(this.#spool.read(from, slot.bytes));
    const request = (): Batch["reply"] => connection.request("log", { task_id, lease_id, offset: from.offset, parts });
    const reply = slot.use(to.offset - from.offset, request);
    void settled(reply);
    return { from, to, reply };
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
