import type { ComponentChildren, VNode } from "preact";
import { type List, type ListPage, PAGE_ROWS } from "../data/list.ts";
import { href, route } from "../data/router.ts";
import { NoMatch } from "./filters.tsx";
import { Empty, Failure, Loading } from "./layout.tsx";

/** For each page that Next has led to, the page before it. A cursor leads only forward. */
const previousPages = new Map<string, string>();

function Pager({ next, newestFirst }: { next: string | null | undefined; newestFirst: boolean }): VNode | null {
  const { section, query } = route.value;
  if (!query.after && !next) return null;
  const at = (after?: string): string => href(section, { ...query, after });
  const previous = previousPages.get(at(query.after));
  const [first, back, forward] = newestFirst ? ["Newest", "Newer", "Older"] : ["First", "Previous", "Next"];
  return (
    <nav class="pager" aria-label="Pages">
      {query.after && (
        <a class="button" href={at()}>
          {first}
        </a>
      )}
      {previous && (
        <a class="button" href={previous}>
          {back}
        </a>
      )}
      {next && (
        <a class="button" href={at(next)} onClick={() => previousPages.set(at(next), at(query.after))}>
          {forward}
        </a>
      )}
    </nav>
  );
}

interface Props<Item> {
  list: List<Item>;
  newestFirst?: boolean;
  filters: ComponentChildren;
  /** Says how many there are. */
  count(page: ListPage<Item>): string;
  /** The filters on an id, as `Scope`s. */
  scopes: ComponentChildren;
  table(page: ListPage<Item>): VNode;
  /** Shown alone when there is nothing to filter. */
  empty: VNode;
}

/** One page of a list, with its filters above it and the links to other pages below. */
export function PagedList<Item>({
  list,
  newestFirst = false,
  filters,
  count,
  scopes,
  table,
  empty,
}: Props<Item>): VNode {
  const { value: page, error, stale } = list;
  const none = page?.items.length === 0;
  if (none && !Object.values(page.query).some(Boolean)) return empty;
  return (
    <>
      {filters}
      <Failure error={error} />
      <div class="count">
        <span role="status" aria-busy={stale && !error}>
          {page && count(page)}
        </span>
        {scopes}
      </div>
      {!page && !error && <Loading />}
      {page && !none && table(page)}
      {none && !page.cursor && <NoMatch />}
      {none && page.cursor && <Empty icon="search" title="No match so far" text="There are older ones to search." />}
      <Pager next={stale ? null : page?.cursor} newestFirst={newestFirst} />
    </>
  );
}

/** The count of a list whose length is known only if it fits one page. */
export function countNewest<Item>(one: string, many: string): Props<Item>["count"] {
  return ({ items: { length }, cursor, query }) => {
    const noun = length === 1 ? one : many;
    if (query.after) return `${length} older ${noun}`;
    if (!cursor) return `${length} ${noun}`;
    return length < PAGE_ROWS ? `${length} ${noun} so far` : `The newest ${length} ${noun}`;
  };
}
