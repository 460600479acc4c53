import { firstPages } from "../../client/first-pages.ts";
import type { AuditEntry } from "../../schemas/entities/access.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { withController } from "../remote/requests.ts";
import { type Columns, printList } from "../remote/tables.ts";
import { printToStderr } from "../terminal.ts";

interface AuditFlags extends RemoteFlags {
  by?: string;
  target?: string;
  search?: string;
  limit: number;
}

function columns(names: Record<string, string> = {}): Columns<AuditEntry> {
  const named = (id: string): string => (names[id] === undefined ? id : `${id} (${names[id]})`);
  return {
    TIME: ({ at }) => at,
    BY: ({ by }) => named(by),
    FROM: ({ address }) => address,
    OPERATION: ({ operation }) => operation,
    TARGET: ({ target }) => target && named(target),
    OUTCOME: ({ outcome }) => outcome,
    DETAILS: ({ details }) => (Object.keys(details).length > 0 ? JSON.stringify(details) : undefined),
  };
}

export function audit({ by: reference, target, search, limit, ...flags }: AuditFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const by = reference === undefined ? undefined : (await controller.request("keys/resolve", { reference })).key_id;
    const { items, cursor, names } = await firstPages(
      (cursor, limit) => controller.request("audit/list", { by, target, search, names: !flags.json, limit, cursor }),
      { maxItems: limit },
    );
    printList(flags, items, columns(names), "No entry matches.");
    if (cursor) printToStderr("There are older entries too. Raise --limit to see them.");
  });
}
