import { computed, signal } from "@preact/signals";
import type { EntityKind } from "../../../../schemas/insight.ts";

const address = signal(location.hash);
addEventListener("hashchange", () => {
  address.value = location.hash;
});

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
  history.replaceState(null, "", hash);
  address.value = hash;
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
