import { firstPages } from "../../client/first-pages.ts";
import type { AuditEntry } from "../../schemas/entities/access.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { collect, withController } from "../remote/requests.ts";
import { type Columns, printList } from "../remote/tables.ts";
import { printToStderr } from "../terminal.ts";

interface AuditFlags extends RemoteFlags {
  by?: string;
  target?: string;
  limit: number;
}

function columns(keyNames: Map<string, string>): Columns<AuditEntry> {
  return {
    TIME: ({ at }) => at,
    BY: ({ by }) => `${by} (${keyNames.get(by)})`,
    FROM: ({ address }) => address,
    OPERATION: ({ operation }) => operation,
    TARGET: ({ target }) => target,
    OUTCOME: ({ outcome }) => outcome,
    DETAILS: ({ details }) => (Object.keys(details).length > 0 ? JSON.stringify(details) : undefined),
  };
}

export function audit({ by: reference, target, limit, ...flags }: AuditFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const by = reference === undefined ? undefined : (await controller.request("keys/resolve", { reference })).key_id;
    const { items: entries, cursor } = await firstPages(
      (cursor, limit) => controller.request("audit/list", { by, target, limit, cursor }),
      { maxItems: limit },
    );
    const keys = flags.json ? [] : await collect(controller.list("keys/list"));
    printList(flags, entries, columns(new Map(keys.map(({ key_id, name }) => [key_id, name]))), "No entry matches.");
    if (cursor) printToStderr("There are older entries too. Raise --limit to see them.");
  });
}
