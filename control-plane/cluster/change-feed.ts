import { setTimeout as sleep } from "node:timers/promises";
import type { ChangeStream, Document, UpdateDescription } from "mongodb";
import type { ErrorHandler } from "../requests/error-handler.ts";
import { foreignWriter } from "../storage/audience.ts";
import type { Database } from "../storage/database.ts";

const REOPEN_MS = 200;
/** Fetching costs as much as ten changes do, so a busy stream is fetched only this often. A short burst is not held up. */
const FETCH_EVERY_MS = 25;
const BURST_FETCHES = 12;
/** Retention deletes from these in bulk, and nothing that is cached depends on it. */
const EXPIRING = ["tasks", "logs"];

/** A change that this server did not make itself. */
export interface ForeignChange {
  id: string;
  removed: boolean;
  /** It revokes a host or a key. */
  revokes: boolean;
  /** MongoDB reports a change in whichever form is smallest: the whole document, whole fields, or dotted paths. */
  document?: Document | undefined;
  update?: UpdateDescription | undefined;
}

export interface ChangeSubscriber {
  /** By collection. If a handler rejects, the change counts as missed. */
  handlers: Record<string, (change: ForeignChange) => unknown>;
  /**
   * `addressed`: those with this server in their audience or with no audience at all, and removals, each with what was
   * written. `unaddressed`: the rest. `inserted`: every insertion. The last two give only the id.
   */
  changes: "addressed" | "unaddressed" | "inserted";
  /** Reloads everything that is cached. It runs whenever changes may have been missed. */
  catchUp(): Promise<unknown>;
  /** Called on each response from the change stream, even an empty one. */
  answered?(): void;
}

/** MongoDB tests these on the oplog, before it builds an event. It could not do that with a `$not`. */
function writtenBy(...$in: (RegExp | null)[]): Document[] {
  return [
    { operationType: "update", "updateDescription.updatedFields.writer": { $in } },
    { operationType: { $in: ["insert", "replace"] }, "fullDocument.writer": { $in } },
  ];
}

function pipelineFor({ handlers, changes }: ChangeSubscriber, serverId: string): Document[] {
  const removals = { operationType: "delete", "ns.coll": { $nin: EXPIRING } };
  const $or = {
    addressed: [...writtenBy(foreignWriter(serverId, true), null), removals],
    unaddressed: writtenBy(foreignWriter(serverId, false)),
    inserted: [{ operationType: "insert" }],
  }[changes];
  const written = changes === "addressed" && { fullDocument: 1, updateDescription: 1 };
  return [
    { $match: { "ns.coll": { $in: Object.keys(handlers) }, $or } },
    { $project: { "ns.coll": 1, documentKey: 1, operationType: 1, ...written } },
  ];
}

function changeOf({ documentKey, operationType, fullDocument, updateDescription }: Document): ForeignChange {
  const written = updateDescription?.updatedFields ?? fullDocument ?? {};
  return {
    id: documentKey._id,
    removed: operationType === "delete",
    revokes: Boolean(written.revoked_at) || (written["state.admission"] ?? written.state?.admission) === "revoked",
    document: fullDocument,
    update: updateDescription,
  };
}

/** The other servers' changes, from a change stream. After a gap it reopens the stream, then reloads the caches. */
export class ChangeFeed {
  readonly #database: Database;
  readonly #subscriber: ChangeSubscriber;
  readonly #handleError: ErrorHandler;
  #stream: ChangeStream<Document, Document> | undefined;
  /** The primary when the stream was opened. */
  #source: string | undefined;
  /** Each opening reloads the caches, which makes up for any earlier change that failed. */
  #openings = 0;
  /** Changes that are applied together share a promise. */
  #lastHandled: Promise<unknown> | undefined;
  #nextFetchAt = -Infinity;
  #stopped = false;

  constructor(database: Database, subscriber: ChangeSubscriber, handleError: ErrorHandler) {
    this.#database = database;
    this.#subscriber = subscriber;
    this.#handleError = handleError;
  }

  /** Resolves once memory is up to date, and from then on keeps it so. */
  async start(): Promise<void> {
    await this.#open();
    void this.follow();
  }

  async stop(): Promise<void> {
    this.#stopped = true;
    await this.#close();
  }

  #watch(resumeAfter?: unknown): ChangeStream<Document, Document> {
    const pipeline = pipelineFor(this.#subscriber, this.#database.serverId);
    this.#source = this.#database.primary;
    this.#stream = this.#database.watch(pipeline, resumeAfter);
    return this.#stream;
  }

  /** A stream stays on a former primary, which goes on answering with nothing if it is cut off from the other members. */
  #followPrimary(): void {
    const resumeAfter = this.#stream?.resumeToken;
    if (!resumeAfter || this.#source === this.#database.primary) return;
    void this.#close();
    this.#watch(resumeAfter);
  }

  async #open(): Promise<void> {
    this.#openings++;
    const first = await this.#watch().tryNext();
    await this.#subscriber.catchUp();
    if (first) this.#handle(first);
  }

  /** Like `start`, but it keeps trying to open the stream, and resolves only after `stop`. */
  async follow(): Promise<void> {
    while (!this.#stopped) {
      try {
        if (!this.#stream) await this.#open();
        while (this.#stream && !this.#stream.closed) {
          const change = await this.#stream.tryNext();
          this.#subscriber.answered?.();
          if (change) this.#handle(change);
          this.#followPrimary();
          if (this.#stream?.bufferedCount() === 0) await this.#pace();
        }
      } catch (error) {
        this.#report(error);
      }
      void this.#close();
      await sleep(REOPEN_MS, undefined, { ref: false });
    }
  }

  async #pace(): Promise<void> {
    const now = performance.now();
    this.#nextFetchAt = Math.max(this.#nextFetchAt + FETCH_EVERY_MS, now - BURST_FETCHES * FETCH_EVERY_MS);
    if (this.#nextFetchAt > now) await sleep(this.#nextFetchAt - now);
  }

  #handle(event: Document): void {
    const opening = this.#openings;
    const handled = this.#subscriber.handlers[event.ns.coll]?.(changeOf(event));
    if (!(handled instanceof Promise) || handled === this.#lastHandled) return;
    this.#lastHandled = handled;
    handled.catch((error: unknown) => {
      this.#report(error);
      if (opening === this.#openings) void this.#close();
    });
  }

  async #close(): Promise<void> {
    const stream = this.#stream;
    this.#stream = undefined;
    await stream?.close().catch((error: unknown) => this.#report(error));
  }

  /** Stopping cuts short whatever is under way, which is no failure. */
  #report(error: unknown): void {
    if (!this.#stopped) this.#handleError(error);
  }
}
