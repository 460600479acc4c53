import type { Document, UpdateFilter } from "mongodb";
import type { HistoryEntry } from "../../schemas/entities.ts";
import { limits } from "../../schemas/limits.ts";
import type { Identified } from "./queries.ts";

export interface Entity extends Identified {
  state: unknown;
  created_at: Date;
  revision: number;
  history: HistoryEntry[];
  /** Where servers share the database, the mark of the last write. */
  writer?: string;
}

/** Fields to replace, where `undefined` removes one. `history` holds only the new entries. */
export type Change<Doc extends Entity> = Partial<Omit<Doc, "_id" | "revision" | "history">> & {
  history?: HistoryEntry[];
};

export interface EntityKind<Doc extends Entity> {
  noun: string;
  /** Each version in memory begins as a copy of this, so all have one layout, which is small and quick to copy. */
  blank: Record<keyof Doc, undefined>;
}

const LEFT_OUT: HistoryEntry[] = [];

export function isAbridged({ history }: Entity): boolean {
  return history === LEFT_OUT;
}

/** The entity without its history, which is most of its size. For keeping in memory, and never for showing. */
export function abridged<Doc extends Entity>({ blank }: EntityKind<Doc>, doc: Doc): Doc {
  return isAbridged(doc) ? doc : Object.assign({ ...blank } as object, doc, { history: LEFT_OUT });
}

/** The next version of an entity, just as MongoDB makes it from `toMongoUpdate`. */
export function applied<Doc extends Entity>({ blank }: EntityKind<Doc>, doc: Doc, change: Change<Doc>): Doc {
  const next: Doc = Object.assign({ ...blank } as object, doc, change);
  const grown = change.history && !isAbridged(doc) ? doc.history.concat(change.history) : doc.history;
  next.history = grown.length > limits.historyEntries ? grown.slice(-limits.historyEntries) : grown;
  next.revision++;
  return next;
}

/** Given the entity as it is stored, this leaves out the removal of fields that it does not have. */
export function toMongoUpdate(change: Document, stored?: Document): UpdateFilter<Document> {
  const update: Document = { $inc: { revision: 1 } };
  for (const field in change) {
    const value = change[field];
    if (field === "history") {
      if (value?.length) update.$push = { history: { $each: value, $slice: -limits.historyEntries } };
    } else if (value !== undefined) {
      update.$set ??= {};
      update.$set[field] = value;
    } else if (!stored || stored[field] !== undefined) {
      update.$unset ??= {};
      update.$unset[field] = null;
    }
  }
  return update;
}
