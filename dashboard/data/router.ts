import { batch, computed, signal } from "@preact/signals";
import type { EntityKind } from "../../schemas/entities/monitoring.ts";

/** Where a page was left: how far it was scrolled, and the row whose link had the focus. */
interface Place {
  top: number;
  row?: string | null | undefined;
}

const address = signal(location.hash);
/** Rises when a link, Back or Forward changes the address, but not when a filter does. */
export const visits = signal(0);
const places = new Map<string, Place>();
/** The state of a history entry that has been shown. A link makes an entry without one. */
const VISITED = "visited";
let destination: Place | undefined;

history.scrollRestoration = "manual";
history.replaceState(VISITED, "");
addEventListener("hashchange", () => {
  places.set(address.value, { top: scrollY, row: document.activeElement?.closest(".row-link")?.getAttribute("href") });
  destination = (history.state === VISITED && places.get(location.hash)) || { top: 0 };
  batch(() => {
    replaceAddress(location.hash);
    visits.value++;
  });
});

/** Starts a page at its top, or where it was left if Back or Forward led to it. */
export function restoreScroll(): void {
  scrollTo(0, destination?.top ?? 0);
}

/** For a list, once its rows are there. It acts once for each visit. */
export function returnToPlace(): void {
  if (!destination) return;
  restoreScroll();
  const rows = document.querySelectorAll<HTMLElement>(".row-link");
  [...rows].find((row) => row.getAttribute("href") === destination?.row)?.focus();
  destination = undefined;
}

/** The address, as `#/SECTION/ID?QUERY`. All that a list shows is decided by it, so it can be shared. */
export const route = computed(() => {
  const [, section = "", id, query] = /^#\/([^/?]*)(?:\/([^?]+))?\/?(?:\?(.*))?$/.exec(address.value) ?? [];
  return { section, id, query: Object.fromEntries(new URLSearchParams(query)) as Record<string, string | undefined> };
});

export function href(section: string, query: Record<string, string | undefined> = {}): string {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value) as string[][]).toString();
  return `#/${section}${text && `?${text}`}`;
}

/** Changes the address without adding to the browser's history. */
export function replaceAddress(hash: string): void {
  address.value = hash;
  history.replaceState(VISITED, "", hash);
}

/** Changes a list's filters, which leads to its first page. */
export function setQuery(changes: Record<string, string | undefined>): void {
  replaceAddress(href(route.value.section, { ...route.value.query, after: undefined, ...changes }));
}

const kindsByPrefix: Record<string, EntityKind> = { h_: "host", d_: "device", t_: "task" };

/** The page of the host, device or task with this id. Other things have none. */
export function pageOf(id: string): string | undefined {
  const kind = kindsByPrefix[id.slice(0, 2)];
  return kind && `#/${kind}s/${id}`;
}
