import { limits } from "../schemas/limits.ts";
import type { Page } from "../schemas/operations/paging.ts";
import { pagesOf } from "../system/pages.ts";

/** The start of a list, up to a number of items or of pages, as one page. Its cursor is null if nothing follows. */
export async function firstPages<Item>(
  fetchPage: (cursor: string | undefined, limit: number) => Promise<Page<Item>>,
  { maxItems = Infinity, maxPages = Infinity },
): Promise<Page<Item>> {
  const items: Item[] = [];
  const names: Record<string, string> = {};
  let last: Page<Item> | undefined;
  let pages = 0;
  for await (const page of pagesOf(
    async (cursor) => (last = await fetchPage(cursor, Math.min(limits.pageItems, maxItems - items.length))),
  )) {
    Object.assign(names, last?.names);
    if (items.push(...page) >= maxItems || ++pages >= maxPages) break;
  }
  return { ...last, items, cursor: last?.cursor ?? null, names };
}
