import type { Document } from "mongodb";
import type { Page } from "../../schemas/operations/paging.ts";
import { selectorConditions } from "./labels.ts";

/** A page of labels and histories at their limits would otherwise be larger than a client may fall behind. */
const PAGE_BYTES = 4 * 1024 * 1024;
const BYTES_PER_HISTORY_ENTRY = 400;

interface Search {
  selector?: string | undefined;
  state?: string | undefined;
  online?: boolean | undefined;
}

interface Listed {
  _id: string;
  history: unknown[];
  tags?: string[];
  driver?: { metadata?: string };
}

/** The conditions of a search among hosts or devices. */
export function searchConditions({ selector, state, online }: Search): Document[] {
  const conditions = selectorConditions(selector);
  if (state !== undefined) conditions.push({ "state.admission": state });
  if (online !== undefined) conditions.push({ "state.presence": online ? { $in: ["online", "faulty"] } : "offline" });
  return conditions;
}

function roughBytes({ history, tags = [], driver }: Listed): number {
  const tagBytes = tags.reduce((sum, tag) => sum + tag.length, 0);
  return history.length * BYTES_PER_HISTORY_ENTRY + tagBytes + (driver?.metadata?.length ?? 0);
}

/** A page as clients see it. It ends early, with a cursor, if its items are unusually large. */
export function viewPage<Doc extends Listed, View>({ items, cursor }: Page<Doc>, view: (doc: Doc) => View): Page<View> {
  const views: View[] = [];
  let bytes = 0;
  for (const [index, doc] of items.entries()) {
    views.push(view(doc));
    bytes += roughBytes(doc);
    if (bytes > PAGE_BYTES && index < items.length - 1) return { items: views, cursor: doc._id };
  }
  return { items: views, cursor };
}
