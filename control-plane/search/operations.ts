import type { Document } from "mongodb";
import { limits } from "../../schemas/limits.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import type { Page } from "../../schemas/operations/paging.ts";
import type { Audit } from "../access/audit.ts";
import type { DeviceRecord } from "../model/device.ts";
import type { HostRecord } from "../model/host.ts";
import { type Operator, visibleTo } from "../model/operator.ts";
import { viewPage } from "../model/search.ts";
import { FOR_TASK_VIEW, taskView } from "../model/work-views.ts";
import type { FleetViews } from "../monitoring/fleet-views.ts";
import type { Handlers } from "../requests/routes.ts";
import type { EntityStore } from "../storage/entity-store.ts";
import { withWaitingReasons } from "../tasks/operations.ts";
import type { SubmissionServices } from "../tasks/submission.ts";
import { auditConditions } from "./audit.ts";
import { deviceConditions, hostConditions } from "./fleet.ts";
import { pageByName } from "./name-order.ts";
import { Names, type SearchServices } from "./names.ts";
import { taskConditions } from "./tasks.ts";
import { explainTimeout, IN_TIME } from "./words.ts";

type FleetSearch = ValidRequest<"controller", "hosts/list" | "devices/list">;

/** Decoding is most of what a long list costs, so what no view of a host or device shows is not read. */
const NOT_SHOWN = Object.fromEntries(
  [
    "signatures",
    "own_labels",
    "token_labels",
    "tags",
    "tokens",
    "instance_id",
    "secret_digest",
    "connection",
    "writer",
  ].map((field) => [field, 0]),
);

const DETAILS = { "driver.metadata": 0, actions: 0, recovery_actions: 0, services: 0, operator_labels: 0 };

function clearDetails(device: DeviceRecord): void {
  device.driver.metadata = undefined;
  device.actions = device.recovery_actions = device.services = [];
  device.operator_labels = {};
}

/** The lists that can be searched. */
export function searchOperations(services: SearchServices & SubmissionServices, audit: Audit, views: FleetViews) {
  const { hosts, devices, tasks } = services;

  /** Makes a handler from a list and from the ids that each of its items mentions. */
  function searchable<Request extends { names?: boolean; history?: boolean }, Item extends object>(
    list: (request: Request, operator: Operator, names: Names) => Promise<Page<Item>>,
    mentions: (item: Item) => unknown[],
  ): (request: Request, operator: Operator) => Promise<Page<Item>> {
    return async (request, operator) => {
      const names = new Names(services, operator);
      const page = await list(request, operator, names).catch(explainTimeout);
      if (request.history === false) for (const item of page.items) Object.assign(item, { history: [] });
      return request.names ? { ...page, names: await names.of(page.items.flatMap(mentions)) } : page;
    };
  }

  async function fleetPage<Doc extends HostRecord | DeviceRecord>(
    store: EntityStore<Doc>,
    conditions: Document[],
    { order, limit, cursor, search, history }: FleetSearch,
    operator: Operator,
    unread: Document = {},
  ): Promise<Page<Doc>> {
    const projection = { ...NOT_SHOWN, ...unread, ...(!history && { history: 0 }) };
    const page = await (order === "name"
      ? pageByName(hosts, store, conditions, { limit, cursor }, operator)
      : store.page(conditions as object[], { limit, cursor, projection, ...(search && IN_TIME) }));
    return viewPage(page, (doc) => doc);
  }

  return {
    "hosts/list": searchable(
      async (request: ValidRequest<"controller", "hosts/list">, operator) => {
        const page = await fleetPage(hosts, await hostConditions(request, operator), request, operator);
        return { ...page, items: await views.hosts(page.items) };
      },
      () => [],
    ),
    "devices/list": searchable(
      async (request: ValidRequest<"controller", "devices/list">, operator, names) => {
        const conditions = await deviceConditions(request, operator, names, tasks);
        const page = await fleetPage(devices, conditions, request, operator, request.details ? {} : DETAILS);
        if (!request.details) for (const device of page.items) clearDetails(device);
        return { ...page, items: await views.devices(page.items, operator) };
      },
      ({ host_id }) => [host_id],
    ),
    "tasks/list": searchable(
      async (request: ValidRequest<"controller", "tasks/list">, operator, names) => {
        const { conditions, scans } = await taskConditions(request, operator, names, tasks.store);
        const stored = await tasks.store.page(conditions, {
          limit: request.limit,
          cursor: request.cursor,
          newestFirst: true,
          projection: FOR_TASK_VIEW,
          ...(scans && { reach: { count: limits.searchReach, among: visibleTo(operator) }, ...IN_TIME }),
        });
        const page = viewPage(stored, taskView);
        return { ...page, items: await withWaitingReasons(services, stored.items, page.items, operator) };
      },
      ({ submitter, device_id, holds, attempts }) => {
        const last = attempts.at(-1);
        return [submitter, device_id, holds, last?.device_id, last?.host_id];
      },
    ),
    "audit/list": searchable(
      async (request: ValidRequest<"controller", "audit/list">, _, names) =>
        audit.list(request, await auditConditions(request.search, names)),
      ({ by, target, details }) => [by, target, ...Object.values(details)],
    ),
  } satisfies Partial<Handlers<"controller", Operator>>;
}
