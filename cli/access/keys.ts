import { formatProfile } from "../../client/profile.ts";
import type { Key, Role } from "../../schemas/entities/access.ts";
import { runBulk } from "../remote/bulk.ts";
import { externalUrls } from "../remote/external-urls.ts";
import type { RemoteFlags, RouteFlags } from "../remote/flags.ts";
import { collect, withController } from "../remote/requests.ts";
import { byName, type Columns, printList, relativeTime } from "../remote/tables.ts";
import { print, printJson, printToStderr } from "../terminal.ts";

interface KeyCreateFlags extends RemoteFlags, RouteFlags {
  role: Role;
  pool?: string[];
  ttl?: number;
  shareLogs?: boolean;
  maxPriority?: number;
  queueShare?: number;
}

const columns: Columns<Key & { queue_used?: number }> = {
  KEY: ({ key_id }) => key_id,
  NAME: ({ name }) => name,
  ROLE: ({ role }) => role,
  POOLS: ({ pools }) => pools?.join(",") ?? "all",
  PRIORITY: ({ role, max_priority }) => (role === "viewer" ? undefined : `up to ${max_priority}`),
  QUEUE: ({ role, queue_share, queue_used }) =>
    role === "viewer"
      ? undefined
      : `${queue_used === undefined ? "" : `${Number(queue_used.toFixed(1))}% of `}${queue_share}%`,
  LOGS: ({ role, share_logs }) => (role === "viewer" ? undefined : share_logs ? "shared" : "private"),
  CREATED: ({ created_at, created_by }) => `${relativeTime(created_at)} by ${created_by}`,
  EXPIRES: ({ expires_at }) => expires_at && relativeTime(expires_at),
  REVOKED: ({ revoked_at, expires_at }) =>
    revoked_at && (revoked_at === expires_at ? "expired" : relativeTime(revoked_at)),
};

export function create(name: string, flags: KeyCreateFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const urls = await externalUrls(controller, flags);
    const pools = flags.pool?.flatMap((list) => list.split(",").map((pool) => pool.trim()));
    const made = await controller.request("keys/create", {
      name,
      role: flags.role,
      pools,
      share_logs: flags.shareLogs,
      ttl_seconds: flags.ttl && Math.ceil(flags.ttl / 1000),
      max_priority: flags.maxPriority,
      queue_share: flags.queueShare,
    });
    const { key } = made;
    const profile = { ...made.profile, urls };
    if (flags.json) return printJson({ key, profile, line: formatProfile(profile) });
    printToStderr(`Key ${key.key_id} has the role ${key.role}, in ${key.pools?.join(", ") ?? "every pool"}.`);
    if (key.share_logs) printToStderr("Runners there can read its tasks' logs, consoles and outputs.");
    if (key.expires_at) printToStderr(`It expires at ${key.expires_at}.`);
    printToStderr(
      "Its profile is a secret, and is not shown again. Put it in MUSTER_PROFILE, or in a file for --profile:\n",
    );
    print(formatProfile(profile));
  });
}

export function list({ all, ...flags }: RemoteFlags & { all?: boolean }): Promise<void> {
  return withController(flags, async (controller) => {
    const keys = (await collect(controller.list("keys/list"))).filter(({ revoked_at }) => all || !revoked_at);
    printList(flags, byName(keys), columns, "There are no keys.");
  });
}

export function revoke(references: string[], flags: RemoteFlags): Promise<void> {
  return runBulk({ operation: "keys/revoke", columns }, references, flags);
}
