import type { Document } from "mongodb";
import type { HistoryEntry } from "../../schemas/entities/fleet.ts";
import { limits } from "../../schemas/limits.ts";
import type { Identified } from "./queries.ts";

export interface Entity extends Identified {
  state: unknown;
  created_at: Date;
  revision: number;
  history: HistoryEntry[];
  /** On a replica set: which server wrote it last, and for which others. See audience.ts. */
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

/**
 * Like `{ ...base, ...parts }`, for what every task or connection goes through. If a literal starts with a spread and
 * then gains a property, V8 gives each result a hidden class of its own, which slows all code that reads it.
 */
export function merged<Base extends object>(base: Base, ...parts: (Partial<Base> | false | undefined)[]): Base {
  return Object.assign({}, base, ...parts);
}

/** The next version of an entity, just as MongoDB makes it from `toMongoUpdate`. */
export function applied<Doc extends Entity>(doc: Doc, change: Change<Doc>): Doc {
  const added = lacksHistory(doc) ? undefined : change.history;
  const history = added ? doc.history.concat(added).slice(-limits.historyEntries) : doc.history;
  return merged<Entity>(doc, change as Partial<Entity>, { history, revision: doc.revision + 1 }) as Doc;
}

/** A change as update operators. Given the version that it was decided on, it removes only the fields that it has. */
export function toMongoUpdate(change: Document, decidedOn?: Document): Document {
  const { history } = change;
  const [$set, $unset]: [Document, Document] = [{}, {}];
  for (const field in change) {
    if (field === "history") continue;
    if (change[field] !== undefined) $set[field] = change[field];
    else if (!decidedOn || decidedOn[field] !== undefined) $unset[field] = true;
  }
  const $push = history?.length ? { history: { $each: history, $slice: -limits.historyEntries } } : {};
  return { $set, $unset, $push, $inc: { revision: 1 } };
}
