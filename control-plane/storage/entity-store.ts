import type { Collection, Document, Filter, IndexDescription } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import type { Page } from "../../schemas/operations/paging.ts";
import { isProblem, notifyAll, reportBug, reportUnless } from "../../system/bugs.ts";
import { type Audience, EVERY_SERVER, serverOfWriter } from "./audience.ts";
import type { Database, WriteOutcome } from "./database.ts";
import {
  applied,
  type Change,
  type Decide,
  type Entity,
  lacksHistory,
  toMongoUpdate,
  withoutHistory,
} from "./entity.ts";
import { KeyedQueue } from "./keyed-queue.ts";
import { isOutage, reportUnlessOutage } from "./outages.ts";
import { findPage, lookupAll, lookupOne, type PageRequest } from "./queries.ts";

const CONFIRM_RETRY_MS = 500;

/** Thrown by `update` when a unique index refuses the change. */
export class DuplicateKey extends Error {}

/** The servers that must hear of a change. With no change, the entity is new. */
export type AudienceOf<Doc extends Entity> = (doc: Doc, change?: Change<Doc>) => Audience;

/** A collection may hold bare markers beside its entities; only entities have a state. */
const IS_ENTITY = { state: { $exists: true } };

/** A stale copy is safe only for a write, which checks the revision. A refusal or a no-op would go unchecked. */
function decideOnCopy<Doc extends Entity>(decide: Decide<Doc>, doc: Doc): Change<Doc> | undefined {
  try {
    return decide(doc);
  } catch (error) {
    reportUnless(error, isProblem, (thrown) => thrown instanceof DuplicateKey);
    return undefined;
  }
}

/** The newer of two copies. Undefined if the newer lacks the history that the caller's copy has. */
function later<Doc extends Entity>(known: Doc | undefined, previous: Doc | undefined): Doc | undefined {
  if (!known || !previous || previous.revision <= known.revision) return known;
  return lacksHistory(previous) && !lacksHistory(known) ? undefined : previous;
}

/** One kind of entity in MongoDB. Each change is conditional on the revision that it was decided on. */
export class EntityStore<Doc extends Entity> {
  readonly collection: Collection<Doc>;
  readonly find: (id: string) => Promise<Doc | undefined>;
  readonly #database: Database;
  readonly #noun: string;
  readonly #audienceOf: AudienceOf<Doc>;
  readonly #queue = new KeyedQueue<Doc | undefined>();
  readonly #refreshing = new Map<string, Promise<unknown>>();
  readonly #listeners: ((doc: Doc) => void)[] = [];
  readonly #removalListeners: ((id: string) => void)[] = [];
  /** Entities whose last write failed in a way that leaves open whether it was stored. */
  readonly #unconfirmed = new Set<string>();
  #needsHistory: (id: string) => boolean = () => false;
  #confirmTimer: NodeJS.Timeout | undefined;
  #closed = false;

  /** The collection's name is the noun's plural. */
  static async open<Doc extends Entity>(
    database: Database,
    noun: string,
    indexes: IndexDescription[],
    audienceOf?: AudienceOf<Doc>,
  ): Promise<EntityStore<Doc>> {
    return new EntityStore(database, await database.collection<Doc>(`${noun}s`, indexes), noun, audienceOf);
  }

  constructor(
    database: Database,
    collection: Collection<Doc>,
    noun: string,
    audienceOf: AudienceOf<Doc> = () => EVERY_SERVER,
  ) {
    this.#database = database;
    this.#audienceOf = audienceOf;
    this.collection = collection;
    this.#noun = noun;
    this.find = lookupOne(collection, "_id", IS_ENTITY as Filter<Doc>);
  }

  /** Listeners get each stored change synchronously, in the order of their registration. They cannot fail the write. */
  onChange(listener: (doc: Doc) => void): void {
    this.#listeners.push(listener);
  }

  /** Listeners learn of what `remove` deletes, and of what `refresh` no longer finds. An id may repeat. */
  onRemove(listener: (id: string) => void): void {
    this.#removalListeners.push(listener);
  }

  /** Listeners get a change to a copy without history as it is, unless `needed` asks for the history, at one read. */
  includeHistoryFor(needed: (id: string) => boolean): void {
    this.#needsHistory = needed;
  }

  /** An entity that is not `visible` looks exactly like one that does not exist. */
  async get(id: string, visible: (doc: Doc) => boolean = () => true): Promise<Doc> {
    const doc = await this.find(id);
    if (!doc || !visible(doc)) throw new MusterError("not_found", `There is no ${this.#noun} with the id ${id}.`);
    return doc;
  }

  /** Makes a batched lookup by an indexed field, which reads no history. */
  lookupWithoutHistory(field: keyof Doc & string): (value: string) => Promise<Doc[]> {
    const lookup = lookupAll(this.collection, field, IS_ENTITY as Filter<Doc>, { history: 0 });
    return async (value) => (await lookup(value)).map((doc) => withoutHistory(doc));
  }

  page(conditions: Filter<Doc>[], request: PageRequest): Promise<Page<Doc>> {
    return findPage(this.collection, [IS_ENTITY as Filter<Doc>, ...conditions], request);
  }

  /** Whether other servers write too, so that cached copies may be stale. */
  get shared(): boolean {
    return this.#database.shared;
  }

  /** On a replica set: whether this version is this server's own write. */
  wroteLast({ writer }: Doc): boolean {
    return serverOfWriter(writer) === this.#database.serverId;
  }

  /** False if a unique index refuses it. */
  async insert(unstamped: Doc): Promise<boolean> {
    const doc = this.#database.stamped(unstamped, this.#audienceOf(unstamped));
    const inserted = await this.#queue.run(doc._id, () =>
      this.#database.insert(this.collection, doc).then(
        (outcome) => {
          if (outcome !== "written") return undefined;
          this.#notify(doc);
          return doc;
        },
        (error: unknown) => this.#failUnconfirmed(doc._id, error),
      ),
    );
    return inserted !== undefined;
  }

  /**
   * Asks `decide` for a change, stores it, and returns the entity as it then is. If another write got in first,
   * `decide` is asked again. Updates of one entity run in the order of the calls. `known` saves the first read, and
   * must be the last version that `onChange` gave. If it lacks its history, the result may too.
   */
  update(id: string, decide: (doc: Doc) => Change<Doc> | undefined, known?: Doc): Promise<Doc> {
    return this.#queue.run(id, async (previous) => {
      const latest = later(known, previous);
      if (latest && !this.#unconfirmed.has(id)) {
        const change = this.shared ? decideOnCopy(decide, latest) : decide(latest);
        if (!change && !this.shared) return latest;
        const changed = change && (await this.#write(latest, change));
        if (changed) return changed;
      }
      for (;;) {
        const doc = await this.get(id);
        // An empty change fences off an unconfirmed write: it raises the revision, so that write can no longer apply.
        const change = decide(doc) ?? (this.#unconfirmed.has(id) ? ({} as Change<Doc>) : undefined);
        if (!change) return doc;
        const changed = await this.#write(doc, change);
        if (changed) return changed;
      }
    });
  }

  /** Reads an entity that another server changed, and notifies the listeners. Queued calls share one read. */
  refresh(id: string): Promise<unknown> {
    const waiting = this.#refreshing.get(id);
    if (waiting) return waiting;
    let started = false;
    const refreshed = this.adopt(id, () => {
      started = true;
      this.#refreshing.delete(id);
      return undefined;
    });
    if (!started) this.#refreshing.set(id, refreshed);
    return refreshed;
  }

  /** Notifies the listeners of the version that `latest` gives, in turn with this server's writes. With none, it reads. */
  adopt(id: string, latest: () => Doc | "known" | undefined): Promise<unknown> {
    return this.#queue.run(id, async (previous) => {
      const doc = latest() ?? (await this.find(id));
      if (doc === "known") return previous;
      if (doc) this.#notify(doc);
      else notifyAll(this.#removalListeners, id);
      return doc;
    });
  }

  /** One change for all that match. Listeners learn of it only through the change stream, if there is one. */
  async updateAll(filter: Document, change: Document, audience: Audience = EVERY_SERVER): Promise<void> {
    await this.#longRunning.updateMany(filter, toMongoUpdate(this.#database.stamped(change, audience, { bulk: true })));
  }

  async remove(ids: string[]): Promise<void> {
    await this.removeAll({ _id: { $in: ids } });
    for (const id of ids) notifyAll(this.#removalListeners, id);
  }

  /** Tells no listener. */
  async removeAll(filter: Document): Promise<void> {
    await this.#longRunning.deleteMany(filter);
  }

  close(): void {
    this.#closed = true;
    clearTimeout(this.#confirmTimer);
  }

  get #longRunning(): Collection {
    return this.#database.longRunning.collection(this.collection.collectionName);
  }

  #write(doc: Doc, decided: Change<Doc>): Promise<Doc | undefined> {
    const change = this.#database.stamped(decided, this.#audienceOf(doc, decided));
    const { _id } = doc;
    const fail = (error: unknown): never => this.#failUnconfirmed(_id, error);
    const conclude = (outcome: WriteOutcome): Doc | undefined | Promise<Doc | undefined> => {
      if (outcome === "duplicate") throw new DuplicateKey();
      if (outcome === "stale") return undefined;
      const changed = applied(doc, change);
      const notify = (version: Doc): Doc => {
        // A newly elected primary can answer a read with what was there before the write.
        if (version.revision < changed.revision) this.#markUnconfirmed(_id);
        else {
          this.#unconfirmed.delete(_id);
          this.#notify(version);
        }
        return changed;
      };
      const mustRead = lacksHistory(changed) && this.#wantsHistory(_id);
      return mustRead ? this.find(_id).then((stored) => stored && notify(stored), fail) : notify(changed);
    };
    const update = toMongoUpdate(change, doc);
    return this.#database.update(this.collection, _id, update, doc.revision).then(conclude, fail);
  }

  #wantsHistory(id: string): boolean {
    try {
      return this.#needsHistory(id);
    } catch (error) {
      reportBug(error);
      return true;
    }
  }

  #notify(doc: Doc): void {
    notifyAll(this.#listeners, doc);
  }

  /** Listeners must still learn of a write that was stored but not acknowledged, such as a revocation. */
  #failUnconfirmed(id: string, error: unknown): never {
    this.#markUnconfirmed(id);
    throw error;
  }

  #markUnconfirmed(id: string): void {
    this.#unconfirmed.add(id);
    this.#scheduleConfirmation();
  }

  /** After an outage the write stays unconfirmed, to be tried again. After a bug, listeners get what can be read. */
  async #confirm(id: string): Promise<void> {
    try {
      await this.update(id, () => undefined);
    } catch (error) {
      if (isOutage(error)) return;
      this.#unconfirmed.delete(id);
      if (error instanceof MusterError) return;
      reportUnlessOutage(error);
      await this.refresh(id).catch((unread: unknown) =>
        isOutage(unread) ? this.#unconfirmed.add(id) : reportUnlessOutage(unread),
      );
    }
  }

  #scheduleConfirmation(): void {
    if (this.#closed) return;
    this.#confirmTimer ??= setTimeout(async () => {
      await Promise.all([...this.#unconfirmed].map((id) => this.#confirm(id)));
      this.#confirmTimer = undefined;
      if (this.#unconfirmed.size > 0) this.#scheduleConfirmation();
    }, CONFIRM_RETRY_MS);
  }
}
