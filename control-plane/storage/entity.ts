import type { Document } from "mongodb";
import type { HistoryEntry } from "../../schemas/entities/fleet.ts";
import { limits } from "../../schemas/limits.ts";
import type { Identified } from "./queries.ts";

export interface Entity extends Identified {
  state: unknown;
  created_at: Date;
  revision: number;
  history: HistoryEntry[];
  /** On a replica set: which server wrote it last. See `Database.stamped`. */
  writer?: string;
}

/** Fields to replace, where `undefined` removes one. `history` holds only the new entries. */
export type Change<Doc extends Entity> = Partial<Fields<Doc>> & { history?: HistoryEntry[] };

/** Decides a change from the stored version. Undefined means that there is nothing to do. */
export type Decide<Doc extends Entity> = (doc: Doc) => Change<Doc> | undefined;

/** Each member of a union keeps its own fields. */
type Fields<Doc> = Doc extends Entity ? Omit<Doc, "_id" | "revision" | "history"> : never;

const LEFT_OUT: HistoryEntry[] = [];

export function lacksHistory({ history }: Entity): boolean {
  return history === LEFT_OUT;
}

/** The entity without its history, which is most of its size. For keeping in memory, and never for showing. */
export function withoutHistory<Doc extends Entity>(doc: Doc): Doc {
  return lacksHistory(doc) ? doc : { ...doc, history: LEFT_OUT };
}

/** The next version of an entity, just as MongoDB makes it from `toMongoUpdate`. */
export function applied<Doc extends Entity>(doc: Doc, change: Change<Doc>): Doc {
  const added = lacksHistory(doc) ? undefined : change.history;
  const history = added ? doc.history.concat(added).slice(-limits.historyEntries) : doc.history;
  return { ...doc, ...change, history, revision: doc.revision + 1 };
}

/** Whatever a pipeline could take for a field's path or an operator is quoted. */
function literal(value: unknown): unknown {
  return typeof value === "object" || (typeof value === "string" && value.startsWith("$"))
    ? { $literal: value }
    : value;
}

/**
 * A change as an update pipeline. Given the version that it was decided on, it fails on any other, by converting the id
 * to a number. MongoDB finds a document by its id alone far faster than by a filter that also names the revision.
 */
export function toMongoUpdate(change: Document, decidedOn?: Document): Document[] {
  const revision = decidedOn
    ? { $cond: [{ $eq: ["$revision", decidedOn.revision] }, decidedOn.revision + 1, { $toInt: "$_id" }] }
    : { $add: ["$revision", 1] };
  const $set: Document = { revision };
  for (const field in change) {
    const value = change[field];
    if (field === "history") {
      if (value?.length)
        $set.history = { $slice: [{ $concatArrays: ["$history", literal(value)] }, -limits.historyEntries] };
    } else if (value !== undefined) $set[field] = literal(value);
    else if (!decidedOn || decidedOn[field] !== undefined) $set[field] = "$$REMOVE";
  }
  return [{ $set }];
}
