import { z } from "zod";
import { auditEntry, key, role } from "../entities/access.ts";
import { id, name, printable, time } from "../fields.ts";
import { limits } from "../limits.ts";
import type { ControllerOperations } from "./define.ts";
import { namedPage, page, pageRequest, searchRequest } from "./paging.ts";

const LONGEST_TTL_SECONDS = 3660 * 86_400;

const pool = printable(1, limits.labelValueLength).refine(
  (text) => text !== "*",
  "must be one pool's name. For every pool, name none",
);

export const accessOperations = {
  "keys/create": {
    summary: "Make a key. This reply is the only place where its secret is shown.",
    role: "admin",
    audited: true,
    request: z
      .object({
        name: name.describe("No other live key may have it."),
        role,
        pools: z.array(pool).min(1).max(limits.poolsPerKey).optional(),
        share_logs: z
          .boolean()
          .optional()
          .describe("Let the runners of its pools read its tasks' logs, consoles and outputs, but not their inputs."),
        ttl_seconds: z
          .int()
          .min(1)
          .max(LONGEST_TTL_SECONDS, "must be at most 3660 days")
          .optional()
          .describe("After this long it ends, as if revoked. By default it does not expire."),
        max_priority: z
          .int()
          .min(0)
          .optional()
          .describe(`By default ${limits.runnerPriority}, or ${limits.adminPriority} for an admin.`),
        queue_share: z
          .int()
          .min(1)
          .max(limits.crowdedQueuePercent)
          .optional()
          .describe(
            `A percentage. By default ${limits.runnerQueuePercent}, or ${limits.adminQueuePercent} for an admin.`,
          ),
      })
      .refine(({ role, pools }) => role !== "admin" || !pools, {
        error: "An admin could move anything into its pools, so only viewers and runners can be confined.",
      })
      .refine(({ role, share_logs }) => role !== "viewer" || !share_logs, {
        error: "A viewer submits no tasks, so it has no logs to share. Give it the role runner.",
      }),
    result: z.object({
      key,
      profile: z.object({ urls: z.array(z.string()), ca: z.string(), key_id: id, secret: z.string() }),
    }),
    unrepeatable: () => true,
  },
  "keys/list": {
    summary: "List keys, without their secrets.",
    role: "admin",
    request: pageRequest,
    result: page(key.extend({ queue_used: z.number().describe("The percentage of the queue that it takes now.") })),
  },
  "keys/resolve": {
    summary: "Find the one key that a name or prefix means.",
    role: "admin",
    request: z.object({ reference: name }),
    result: key,
  },
  "keys/revoke": {
    summary: "Revoke a key permanently, and close its connections and dashboards. A key cannot revoke itself.",
    role: "admin",
    audited: true,
    request: z.object({ key_id: id }),
    result: key,
  },
  "keys/self": { summary: "Describe the caller's own key.", role: "viewer", request: z.object({}), result: key },
  "dashboard/link": {
    summary: "Make a one-time login to the dashboard, as the caller. Open `path` on the server's HTTP port.",
    role: "viewer",
    audited: true,
    request: z.object({}),
    result: z.object({ path: z.string(), plain_http: z.boolean(), expires_at: time }),
  },
  "dashboard/logout": {
    summary: "End the caller's dashboard session. With a key's own secret it does nothing.",
    role: "viewer",
    request: z.object({}),
    result: z.object({}),
  },
  "audit/list": {
    summary: "List the audit log, newest first.",
    role: "admin",
    request: searchRequest.extend({ by: id.optional(), target: id.optional() }),
    result: namedPage(auditEntry),
  },
} as const satisfies ControllerOperations;
