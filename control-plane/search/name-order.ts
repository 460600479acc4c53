import type { Collection, Document } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { Page } from "../../schemas/operations/paging.ts";
import { canSee, type Viewer } from "../model/operator.ts";
import { allVisibleTo } from "../model/search.ts";
import type { PageRequest } from "../storage/queries.ts";
import { IN_TIME } from "./words.ts";

/** Puts rack-9 before rack-10. The hosts have an index in this order. */
const COLLATION = { locale: "en", numericOrdering: true };
const { compare } = new Intl.Collator("en", { numeric: true });
/** A page's documents are read at once, and each can be large. */
const MOST_ITEMS = 100;
const FIRST_HOSTS = 64;
const MOST_HOSTS = 2048;

interface Row {
  _id: string;
  name: string;
  host_id?: string;
}

interface Listing {
  hosts: Collection<Row>;
  /** The hosts again, or the devices. */
  rows: Collection<Row>;
  hostField: "_id" | "host_id";
  conditions: Document[];
}

const hostOf = ({ _id, host_id }: Row): string => host_id ?? _id;
const byName = (one: Row, other: Row): number => compare(one.name, other.name) || compare(one._id, other._id);

function read(collection: Collection<Row>, conditions: Document[], limit?: number): Promise<Row[]> {
  const options = { projection: { name: 1, host_id: 1 }, limit, batchSize: limit ?? 10_000, ...IN_TIME };
  return collection.find({ $and: [{ name: { $exists: true } }, ...conditions] }, options).toArray();
}

/** Sorts rows by their hosts, which are in order, and then by name. With `last`, keeps only what follows that. */
function arrange(rows: Row[], hosts: Row[], last: Row | undefined): Row[] {
  const places = new Map(hosts.map(({ _id }, place) => [_id, place]));
  const placeOf = (row: Row): number => places.get(hostOf(row)) ?? -1;
  const order = (one: Row, other: Row): number => placeOf(one) - placeOf(other) || byName(one, other);
  return rows.filter((row) => !last || order(row, last) > 0).sort(order);
}

async function sortFew({ hosts }: Listing, rows: Row[], last: Row | undefined): Promise<Row[]> {
  const $in = [...rows, ...(last ? [last] : [])].map(hostOf);
  return arrange(rows, (await read(hosts, [{ _id: { $in } }])).sort(byName), last);
}

/**
 * Takes the hosts in order, more of them each time, until they have given over `limit` rows. The conditions stay out of
 * the collated query, where they could use no index and the pool `01` would equal the pool `1`.
 */
async function walkHosts(listing: Listing, last: Row | undefined, limit: number): Promise<Row[]> {
  const { hosts, rows, hostField, conditions } = listing;
  const found: Row[] = [];
  let [start] = last ? await read(hosts, [{ _id: hostOf(last) }]) : [];
  for (let size = FIRST_HOSTS, from = "$gte"; ; size = Math.min(2 * size, MOST_HOSTS), from = "$gt") {
    const { name = "", _id = "" } = start ?? {};
    const batch = await hosts
      .find({ $or: [{ name: { $gt: name } }, { name, _id: { [from]: _id } }] }, { projection: { name: 1 }, ...IN_TIME })
      .collation(COLLATION)
      .sort({ name: 1, _id: 1 })
      .limit(size)
      .toArray();
    const theirs = await read(rows, [{ [hostField]: { $in: batch.map(hostOf) } }, ...conditions]);
    found.push(...arrange(theirs, batch, last).slice(0, limit + 1));
    if (found.length > limit || batch.length < size) return found;
    start = batch.at(-1);
  }
}

/**
 * A page of hosts by name, or of devices by their hosts' names and then their own. A few matches are sorted here, and
 * counted. Many are found by walking the hosts, which stops once the page is full.
 */
export async function pageByName<Doc extends Row & { tags: string[] }>(
  { collection: hosts }: { collection: unknown },
  { collection }: { collection: Collection<Doc> },
  conditions: Document[],
  { limit: asked, cursor }: PageRequest,
  viewer: Viewer,
): Promise<Page<Doc> & { matches?: number; total: number }> {
  const limit = Math.min(asked, MOST_ITEMS);
  const rows = collection as unknown as Collection<Row>;
  const listing = { hosts, rows, hostField: rows === hosts ? "_id" : "host_id", conditions } as Listing;
  const whole = async (filter: Document): Promise<Doc[]> => (await rows.find(filter).toArray()) as Doc[];

  const [last] = cursor ? await whole({ _id: cursor }) : [];
  if (cursor && !(last?.tags && canSee(viewer, last))) {
    throw new MusterError("not_found", "The list has changed where this page began. Start from its first page.");
  }
  const [some, total] = await Promise.all([
    read(rows, conditions, limits.pageItems + 1),
    rows.countDocuments(allVisibleTo(viewer), IN_TIME),
  ]);
  const matches = some.length > limits.pageItems ? undefined : some.length;
  const ordered = await (matches === undefined ? walkHosts(listing, last, limit) : sortFew(listing, some, last));
  const ids = ordered.slice(0, limit).map(({ _id }) => _id);
  const docs = new Map((await whole({ _id: { $in: ids } })).map((doc) => [doc._id, doc]));
  const items = ids.flatMap((id) => docs.get(id) ?? []).filter((doc) => canSee(viewer, doc));
  return { items, cursor: ordered.length > limit ? (ids.at(-1) as string) : null, matches, total };
}
