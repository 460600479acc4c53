import { computed, signal } from "@preact/signals";
import type { EntityKind } from "../../schemas/entities/monitoring.ts";

const address = signal(location.hash);
const scrolledTo = new Map<string, number>();
/** The state of a history entry that has been shown. A link makes an entry without one. */
const VISITED = "visited";
let returned = false;

history.scrollRestoration = "manual";
history.replaceState(VISITED, "");
addEventListener("hashchange", () => {
  scrolledTo.set(address.value, scrollY);
  returned = history.state === VISITED;
  replaceAddress(location.hash);
});

/** Starts a page at its top, or where it was left if Back or Forward led to it. */
export function restoreScroll(): void {
  scrollTo(0, (returned && scrolledTo.get(address.value)) || 0);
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

export function setQuery(changes: Record<string, string | undefined>): void {
  replaceAddress(href(route.value.section, { ...route.value.query, ...changes }));
}

const kindsByPrefix: Record<string, EntityKind> = { h_: "host", d_: "device", t_: "task" };

/** The page of the host, device or task with this id. Other things have none. */
export function pageOf(id: string): string | undefined {
  const kind = kindsByPrefix[id.slice(0, 2)];
  return kind && `#/${kind}s/${id}`;
}
