import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { firstPages } from "../../client/first-pages.ts";
import type { Page } from "../../schemas/operations/paging.ts";
import { type Live, useLive } from "./live.ts";
import { returnToPlace, route, visits } from "./router.ts";

export const PAGE_ROWS = 50;
/** A search can give short pages. After this many, the reader decides whether to look further. */
const MOST_REQUESTS = 10;
const TYPING_MS = 150;

export type Query = Record<string, string | undefined>;
type Answer<Item> = Page<Item> & { matches?: number | undefined; total?: number | undefined };
/** An answer, and the query that it is for. */
export type ListPage<Item> = Answer<Item> & { query: Query };

/** What the operations of all lists take. */
export interface Paging {
  search: string | undefined;
  cursor: string | undefined;
  limit: number;
  names: true;
}

export interface List<Item> extends Live<ListPage<Item>> {
  /** What shows is for an earlier address. */
  stale: boolean;
}

/** The address's query, once there is a pause in the typing that changes it. */
function useSettledQuery(): Query {
  const { query } = route.value;
  const visit = visits.value;
  const [settled, setSettled] = useState({ query, visit });
  useEffect(() => {
    const timer = setTimeout(() => setSettled({ query, visit }), TYPING_MS);
    return () => clearTimeout(timer);
  }, [query, visit]);
  return visit === settled.visit ? settled.query : query;
}

/**
 * The page of a list that the address asks for, kept current. The server searches, sorts and pages. `topicOf` gives
 * the fleet topic of a row whose changes should show at once.
 */
export function useList<Item>(
  load: (paging: Paging, query: Query) => Promise<Answer<Item>>,
  topicOf?: (item: Item) => string,
): List<Item> {
  const query = useSettledQuery();
  const key = JSON.stringify(query);
  // A search of several requests stops once another has replaced it.
  const wanted = useRef(key);
  wanted.current = key;
  const { value, error } = useLive(
    async () => {
      function fetchPage(cursor: string | undefined, limit: number): Promise<Page<Item>> {
        if (wanted.current !== key) return Promise.resolve({ items: [], cursor: null });
        return load({ search: query.q, cursor: cursor ?? query.after, limit, names: true }, query);
      }
      return { query, ...(await firstPages(fetchPage, { maxItems: PAGE_ROWS, maxPages: MOST_REQUESTS })) };
    },
    key,
    topicOf && (({ items }) => items.map(topicOf)),
  );
  const stale = JSON.stringify(value?.query) !== JSON.stringify(route.value.query);
  useLayoutEffect(() => {
    if (!stale) returnToPlace();
  }, [stale, visits.value]);
  return { value, error, stale };
}
