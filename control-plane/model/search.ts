import type { Document } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import type { Labels } from "../../schemas/fields.ts";
import type { Page } from "../../schemas/operations/paging.ts";
import { idPrefix, onlyMatch } from "../storage/queries.ts";
import type { HostRecord, HostStore } from "./host.ts";
import { type Operator, type Viewer, visibleTo } from "./operator.ts";

/** A page of the largest possible entities would otherwise overflow the connection's send buffer. */
const PAGE_BYTES = 4 * 1024 * 1024;
const BYTES_PER_HISTORY_ENTRY = 400;
const CANDIDATES = 20;

interface Listed {
  _id: string;
  history?: unknown[];
  labels?: Labels;
  driver?: { metadata?: string };
}

function roughBytes({ history = [], labels = {}, driver }: Listed): number {
  let labelBytes = 0;
  for (const key in labels) labelBytes += key.length + (labels[key] as string).length;
  return history.length * BYTES_PER_HISTORY_ENTRY + labelBytes + (driver?.metadata?.length ?? 0);
}

/** A page as clients see it. It ends early, with a cursor, if its items are unusually large. */
export function viewPage<Doc extends Listed, View>(page: Page<Doc>, view: (doc: Doc) => View): Page<View> {
  const { items } = page;
  const views: View[] = [];
  let bytes = 0;
  for (const [index, doc] of items.entries()) {
    views.push(view(doc));
    bytes += roughBytes(doc);
    if (bytes > PAGE_BYTES && index < items.length - 1) return { ...page, items: views, cursor: doc._id };
  }
  return { ...page, items: views };
}

/** The one host that an id, a prefix or a name means. A name counts only once its host has been admitted. */
export async function resolveHost(hosts: HostStore, reference: string, operator: Operator): Promise<HostRecord> {
  const named = (filter: object): Promise<HostRecord[]> =>
    hosts.collection
      .find({ $and: [{ name: reference }, filter, ...visibleTo(operator)] }, { limit: CANDIDATES })
      .toArray();
  const [byId, byName] = await Promise.all([
    hosts.page([idPrefix(reference), ...visibleTo(operator)], { limit: CANDIDATES }),
    named({ "state.admission": { $in: ["active", "draining"] } }),
  ]);
  const matches = [...new Map([...byId.items, ...byName].map((host) => [host._id, host])).values()];
  if (matches.length > 0) return onlyMatch("host", reference, matches);
  if ((await named({ "state.admission": "pending" })).length > 0) {
    throw new MusterError(
      "not_found",
      `A pending host calls itself "${reference}", but any machine can claim any name. ` +
        "Check its serial and address in `muster hosts list --state pending`, and give its id.",
    );
  }
  return onlyMatch("host", reference, await named({ admitted_at: { $exists: true } }));
}

/** Every host or device that a viewer can see, as an index alone can count them. A marker among the hosts is left out. */
export function allVisibleTo(viewer: Viewer): Document {
  return visibleTo(viewer)[0] ?? { name: { $gte: "" } };
}
