import { LRUCache } from "lru-cache";
import type { Document } from "mongodb";
import { type Entity, merged } from "../storage/entity.ts";
import type { EntityStore } from "../storage/entity-store.ts";
import type { ForeignChange } from "./change-feed.ts";

/** More than a server can change while its stream lags by the second after which it holds requests back. */
const REVISIONS_KEPT = 30_000;

function revisionOf({ document, update }: ForeignChange): number | undefined {
  return (document ?? update?.updatedFields)?.revision;
}

/** The entity after a change. Undefined if the change does not follow this version, or is in a form that Muster does not write. */
export function replayed<Doc extends Entity>(doc: Doc | undefined, change: ForeignChange): Doc | undefined {
  const { document, update } = change;
  const revision = revisionOf(change);
  if (revision === undefined) return undefined;
  if (doc && doc.revision >= revision) return doc;
  if (document) return document as Doc;
  if (doc?.revision !== revision - 1 || !update || update.truncatedArrays?.length) return undefined;
  const next = merged<Document>(doc);
  for (const [path, value] of Object.entries(update.updatedFields ?? {})) {
    if (!path.includes(".")) next[path] = value;
    else if (path === `history.${next.history.length}`) next.history = [...next.history, value];
    else return undefined;
  }
  for (const path of update.removedFields ?? []) {
    if (path.includes(".")) return undefined;
    next[path] = undefined;
  }
  return next as Doc;
}

/** Applies other servers' changes to cached entities, which saves reading each. Those that arrive together count as one. */
export class CarriedChanges<Doc extends Entity> {
  readonly #store: EntityStore<Doc>;
  readonly #cached: (id: string) => Doc | undefined;
  /** What listeners last got. A change can arrive after this server has itself read or written a later one. */
  readonly #announced = new LRUCache<string, number>({ max: REVISIONS_KEPT });
  #gaps = 0;
  #batch: { changes: Map<string, ForeignChange[]>; applied: Promise<unknown> } | undefined;

  constructor(store: EntityStore<Doc>, cached: (id: string) => Doc | undefined) {
    this.#store = store;
    this.#cached = cached;
    store.onChange(({ _id, revision }) => void this.#announced.set(_id, revision));
  }

  /** Call it before a reload. A change from before a gap could bring back an entity that ended in the gap. */
  dropPending(): void {
    this.#gaps++;
  }

  /** `earlier` gives whatever must be done before the batch is applied. */
  add(change: ForeignChange, earlier: () => Promise<unknown>): Promise<unknown> {
    this.#batch ??= this.#beginBatch(earlier);
    const { changes, applied } = this.#batch;
    changes.get(change.id)?.push(change) ?? changes.set(change.id, [change]);
    return applied;
  }

  #beginBatch(earlier: () => Promise<unknown>): { changes: Map<string, ForeignChange[]>; applied: Promise<unknown> } {
    const changes = new Map<string, ForeignChange[]>();
    const gaps = this.#gaps;
    const apply = async (): Promise<unknown> => {
      await new Promise(setImmediate);
      this.#batch = undefined;
      await earlier();
      return Promise.all(Array.from(changes, ([id, each]) => this.#apply(id, each, gaps)));
    };
    return { changes, applied: apply() };
  }

  #apply(id: string, changes: ForeignChange[], gaps: number): Promise<unknown> {
    return this.#store.adopt(id, () => {
      if (gaps !== this.#gaps) return "known";
      const announced = this.#announced.peek(id) ?? 0;
      const news = changes.filter((change) => (revisionOf(change) ?? Infinity) > announced);
      return news.length === 0 ? "known" : news.reduce<Doc | undefined>(replayed, this.#cached(id));
    });
  }
}
