import type { Controller, Device, Host, Request } from "../../client/index.ts";
import { limits } from "../../schemas/limits.ts";
import type { Page } from "../../schemas/operations/paging.ts";

/** Ids are random from their first character, so these split any list into about equal thirds. */
const SPLITS = ["b", "p"];

interface Listed {
  hosts: Host;
  devices: Device;
}

/**
 * All the hosts or devices that match, in the order of their ids, with any names that were asked for. The thirds of a
 * long list are fetched side by side, so that MongoDB, the server and this process do not wait for each other.
 */
export async function listAll<Kind extends keyof Listed>(
  controller: Controller,
  kind: Kind,
  filters: Omit<Request<`${Kind}/list`>, "cursor" | "limit" | "order">,
): Promise<{ items: Listed[Kind][]; names: Map<string, string> }> {
  const names = new Map<string, string>();
  const idOf = (item: Host | Device): string => ("device_id" in item ? item.device_id : item.host_id);
  async function pageAfter(cursor?: string): Promise<Page<Listed[Kind]>> {
    const request = { ...filters, limit: limits.pageItems, cursor } as Request<`${Kind}/list`>;
    const page = (await controller.request(`${kind}/list` as const, request)) as Page<Listed[Kind]>;
    for (const id in page.names) names.set(id, page.names[id] as string);
    return page;
  }
  async function between(start: string, end = "~"): Promise<Listed[Kind][]> {
    const found: Listed[Kind][] = [];
    for (let cursor: string | null = start; cursor && cursor < end; ) {
      const page: Page<Listed[Kind]> = await pageAfter(cursor);
      found.push(...page.items.filter((item) => idOf(item) <= end));
      cursor = page.cursor;
    }
    return found;
  }
  const { items, cursor } = await pageAfter();
  if (!cursor) return { items, names };
  const starts = [cursor, ...SPLITS.map((split) => `${kind[0]}_${split}`).filter((start) => start > cursor)];
  const rest = await Promise.all(starts.map((start, index) => between(start, starts[index + 1])));
  return { items: items.concat(...rest), names };
}
