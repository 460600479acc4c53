import type { Collection, Document } from "mongodb";
import type { Concern } from "../../schemas/entities/monitoring.ts";
import { type Viewer, visibleTo } from "../model/operator.ts";
import type { Entity } from "../storage/entity.ts";
import type { EntityStore } from "../storage/entity-store.ts";

export const EXAMPLES = 5;

/** One kind of trouble. The command and the dashboard show any, so a new one needs only a source in status.ts. */
export interface ConcernType extends Pick<Concern, "concern" | "kind" | "severity" | "filter"> {
  /** Follows the count and the kind, as in "4 hosts offline". */
  text: string;
}

/** `count` is needed only if the examples are not all that there are. */
export function concernOf(
  { text, ...type }: ConcernType,
  examples: Concern["examples"],
  count = examples.length,
): Concern {
  const summary = `${count.toLocaleString("en")} ${type.kind}${count === 1 ? "" : "s"} ${text}`;
  return { ...type, summary, count, examples: examples.slice(0, EXAMPLES) };
}

export function countVisible(
  { collection }: { collection: unknown },
  viewer: Viewer,
  condition: Document,
): Promise<number> {
  return (collection as Collection).countDocuments({ $and: [condition, ...visibleTo(viewer)] });
}

/** A concern about the hosts or devices that meet a condition, which an index should answer. */
export async function storedConcern<Doc extends Entity & { name: string }>(
  type: ConcernType,
  store: EntityStore<Doc>,
  viewer: Viewer,
  condition: Document,
  detail: (doc: Doc) => string,
): Promise<Concern> {
  const filter: object = { $and: [condition, ...visibleTo(viewer)] };
  const docs = (await store.collection.find(filter, { limit: EXAMPLES }).toArray()) as Doc[];
  const examples = docs.map((doc) => ({ id: doc._id, name: doc.name, detail: detail(doc) }));
  return concernOf(type, examples, docs.length < EXAMPLES ? docs.length : await countVisible(store, viewer, condition));
}
