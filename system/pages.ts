import type { Page } from "../schemas/operations/paging.ts";

/** Each page of a list in turn. The next is fetched only when the reader asks for it. */
export async function* pagesOf<Item>(fetchPage: (cursor?: string) => Promise<Page<Item>>): AsyncGenerator<Item[]> {
  let cursor: string | undefined;
  do {
    const page = await fetchPage(cursor);
    yield page.items;
    cursor = page.cursor ?? undefined;
  } while (cursor);
}
