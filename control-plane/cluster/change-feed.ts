import { setTimeout as sleep } from "node:timers/promises";
import type { ChangeStream, Document } from "mongodb";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { Database } from "../storage/database.ts";

const REOPEN_MS = 200;

/** A change that this server did not make itself. */
export interface ForeignChange {
  id: string;
  removed: boolean;
  /** It revokes a host or a key. */
  revokes: boolean;
  /** The whole document. Only the `servers` collection has it. */
  document?: Document;
}

export interface ChangeSubscriber {
  /** By collection. If a handler rejects, the change counts as missed. */
  handlers: Record<string, (change: ForeignChange) => unknown>;
  /** Reloads everything that is cached. It runs whenever changes may have been missed. */
  catchUp(): Promise<unknown>;
  /** Called on each response from the change stream, even an empty one. */
  answered(): void;
}

/** MongoDB reports an update in whichever form is smallest: the whole document, whole fields, or dotted paths. */
const WRITTEN = { $ifNull: ["$updateDescription.updatedFields", "$fullDocument"] };
const SIGNS_OF_REVOCATION = [
  { $eq: ["$$written.state.admission", "revoked"] },
  { $eq: [{ $getField: { field: "state.admission", input: "$$written" } }, "revoked"] },
  "$$written.revoked_at",
];

function pipelineFor(collections: string[], serverId: string): Document[] {
  const foreign = { $not: new RegExp(`^${serverId} `) };
  return [
    {
      $match: {
        "ns.coll": { $in: collections },
        "fullDocument.writer": foreign,
        "updateDescription.updatedFields.writer": foreign,
      },
    },
    {
      $project: {
        collection: "$ns.coll",
        id: "$documentKey._id",
        removed: { $eq: ["$operationType", "delete"] },
        revokes: { $let: { vars: { written: WRITTEN }, in: { $or: SIGNS_OF_REVOCATION } } },
        document: { $cond: [{ $eq: ["$ns.coll", "servers"] }, "$fullDocument", "$$REMOVE"] },
      },
    },
  ];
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
  #stopped = false;

  constructor(database: Database, subscriber: ChangeSubscriber, handleError: ErrorHandler) {
    this.#database = database;
    this.#subscriber = subscriber;
    this.#handleError = handleError;
  }

  /** Resolves once memory is up to date, and from then on keeps it so. */
  async start(): Promise<void> {
    await this.#open();
    void this.#follow();
  }

  async stop(): Promise<void> {
    this.#stopped = true;
    await this.#close();
  }

  #watch(resumeAfter?: unknown): ChangeStream<Document, Document> {
    const pipeline = pipelineFor(Object.keys(this.#subscriber.handlers), this.#database.serverId);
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

  async #follow(): Promise<void> {
    while (!this.#stopped) {
      try {
        if (!this.#stream) await this.#open();
        while (this.#stream && !this.#stream.closed) {
          const change = await this.#stream.tryNext();
          this.#subscriber.answered();
          if (change) this.#handle(change);
          this.#followPrimary();
        }
      } catch (error) {
        this.#report(error);
      }
      void this.#close();
      await sleep(REOPEN_MS, undefined, { ref: false });
    }
  }

  #handle(change: Document): void {
    const opening = this.#openings;
    const handled = this.#subscriber.handlers[change.collection]?.(change as ForeignChange);
    if (!(handled instanceof Promise)) return;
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
