import type { IndexDescription } from "mongodb";
import type { Key } from "../../schemas/entities/access.ts";
import { limits } from "../../schemas/limits.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";

export type KeyTerms = ValidRequest<"controller", "keys/create">;

export interface KeyRecord extends Omit<KeyTerms, "ttl_seconds"> {
  _id: string;
  secret_digest: string;
  /** Its name, until it ends. Keys from format 1 lack it, since they may share a name. */
  unique_name?: string;
  created_at: Date;
  created_by: string;
  revoked_at?: Date;
  expires_at?: Date;
  /** It has expired, and its reservations have been ended. */
  expiry_handled?: true;
}

export const keyIndexes: IndexDescription[] = [
  { key: { name: 1 } },
  { key: { unique_name: 1 }, unique: true, sparse: true },
  { key: { expiry_handled: 1, expires_at: 1 } },
  { key: { expires_at: 1 }, sparse: true },
];

/** Whether it has been neither revoked nor outlived. */
export function isLive({ revoked_at, expires_at }: KeyRecord): boolean {
  return !revoked_at && !(expires_at && expires_at <= new Date());
}

/** A key that was made without a limit has its role's default. */
export function limitsOf({ role, max_priority, queue_share }: KeyRecord): Pick<Key, "max_priority" | "queue_share"> {
  const admin = role === "admin";
  return {
    max_priority: max_priority ?? (admin ? limits.adminPriority : limits.runnerPriority),
    queue_share: queue_share ?? (admin ? limits.adminQueuePercent : limits.runnerQueuePercent),
  };
}

export function keyView(key: KeyRecord): Key {
  const { _id, name, role, pools, share_logs = false, created_at, created_by, revoked_at, expires_at } = key;
  const ended_at = isLive(key) ? undefined : (revoked_at ?? expires_at);
  return {
    key_id: _id,
    name,
    role,
    pools: pools ?? null,
    share_logs,
    ...limitsOf(key),
    created_by,
    created_at: created_at.toISOString(),
    expires_at: expires_at?.toISOString() ?? null,
    revoked_at: ended_at?.toISOString() ?? null,
  };
}
