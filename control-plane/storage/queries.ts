import type { Collection, Document, Filter } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import type { Page } from "../../schemas/operations/paging.ts";
import { batched } from "./batcher.ts";

export interface Identified {
  _id: string;
}

export interface PageRequest {
  limit: number;
  cursor?: string | null | undefined;
  /** For ids that rise with time. */
  newestFirst?: boolean;
  projection?: Document | undefined;
  /**
   * For conditions that no index serves: look at only the next `count` documents, and end the page there. They are
   * counted `among` those whose ids the caller may know, since the last one becomes the cursor.
   */
  reach?: { count: number; among: Document[] };
  maxTimeMS?: number;
}

/** Finds the documents with a value in an indexed field or list, in one query for all who ask at the same time. */
export function lookupAll<Doc extends Identified>(
  collection: Collection<Doc>,
  field: keyof Doc & string,
  scope: Filter<Doc> = {},
  projection?: Document,
): (value: string) => Promise<Doc[]> {
  return batched(async (values: string[], signal) => {
    const found = new Map<unknown, Doc[]>(values.map((value) => [value, []]));
    const filter = { ...scope, [field]: { $in: [...found.keys()] } } as Filter<Doc>;
    for (const doc of (await collection.find(filter, { batchSize: 100_000, projection, signal }).toArray()) as Doc[]) {
      const value = doc[field];
      for (const each of Array.isArray(value) ? value : [value]) found.get(each)?.push(doc);
    }
    return values.map((value) => found.get(value) as Doc[]);
  });
}

/** Like `lookupAll`, for a field with a unique index. */
export function lookupOne<Doc extends Identified>(
  collection: Collection<Doc>,
  field: keyof Doc & string,
  scope: Filter<Doc> = {},
): (value: string) => Promise<Doc | undefined> {
  const lookup = lookupAll(collection, field, scope);
  return async (value) => (await lookup(value))[0];
}

/**
 * One page in the order of ids. The cursor is the last id, so paging never skips or repeats what stays in place. A page
 * is one reply from MongoDB, so large documents end it early, at 16 MiB, rather than fill the heap.
 */
export async function findPage<Doc extends Identified>(
  collection: Collection<Doc>,
  conditions: Filter<Doc>[],
  { limit, cursor, newestFirst, projection, reach, maxTimeMS }: PageRequest,
): Promise<Page<Doc>> {
  const sort = { _id: newestFirst ? -1 : 1 } as const;
  const onward = newestFirst ? { $lt: cursor ?? "~" } : { $gt: cursor ?? "" };
  const end =
    reach &&
    (await collection.findOne({ $and: [...reach.among, { _id: onward }] } as Filter<Doc>, {
      projection: { _id: 1 },
      sort,
      skip: reach.count - 1,
      maxTimeMS,
    }));
  const range = end ? { ...onward, [newestFirst ? "$gte" : "$lte"]: end._id } : onward;
  const filter = { $and: [...conditions, { _id: range }] } as Filter<Doc>;
  const found = collection.find(filter, { projection, sort, limit: limit + 1, batchSize: limit + 1, maxTimeMS });
  await found.hasNext();
  const docs = found.readBufferedDocuments() as Doc[];
  const more = docs.length > limit || found.id?.isZero() === false;
  await found.close();
  const items = docs.slice(0, limit);
  return { items, cursor: more ? (items.at(-1) as Doc)._id : ((end?._id as string | undefined) ?? null) };
}

/** Matches every id that starts with the text. Ids hold only characters that sort before `~`. */
export function idPrefix(prefix: string): { _id: { $gte: string; $lt: string } } {
  return { _id: { $gte: prefix, $lt: `${prefix}~` } };
}

/** The one thing that a person's reference means. A whole id always wins; anything else must be unambiguous. */
export function onlyMatch<Doc extends Identified>(noun: string, reference: string, matches: Doc[]): Doc {
  const match = matches.find(({ _id }) => _id === reference) ?? (matches.length === 1 ? matches[0] : undefined);
  if (match) return match;
  if (matches.length === 0) {
    throw new MusterError("not_found", `No ${noun} is known as "${reference}". List them, and give its id.`);
  }
  const examples = matches.slice(0, 5).map(({ _id }) => _id);
  throw new MusterError(
    "conflict",
    `"${reference}" fits several ${noun}s, such as ${examples.join(", ")}. Give an id.`,
  );
}
