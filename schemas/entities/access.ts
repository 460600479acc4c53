import { z } from "zod";
import { id, time } from "../fields.ts";

/** Each role can do all that those before it can. */
export const role = z.enum(["viewer", "runner", "admin"]);

export const key = z.object({
  key_id: id,
  name: z.string(),
  role,
  pools: z.array(z.string()).nullable().describe("The only pools that it sees and uses. Null is all."),
  share_logs: z.boolean().describe("The runners of its pools may read its tasks' logs, consoles and outputs."),
  max_priority: z.int().describe("The highest priority that it can give a task or a reservation."),
  queue_share: z.int().describe("The percentage of the queue that its unfinished tasks and reservations can take."),
  created_at: time,
  created_by: z.string(),
  expires_at: time.nullable(),
  revoked_at: time.nullable().describe("When it was revoked, or expired."),
});

export const auditEntry = z.object({
  audit_id: id,
  at: time,
  by: id,
  address: z.string().nullable(),
  operation: z.string(),
  target: id.nullable(),
  details: z.record(z.string(), z.unknown()).describe("The request's other fields, without secrets."),
  outcome: z.string().describe("`ok`, an error's code, or `unknown` if the server stopped before it could say."),
});

/** What the dashboard gets for a login link: a credential that acts as the key which made the link. */
export const dashboardSession = z.object({ key_id: id, secret: z.string(), expires_at: time });

export type Role = z.infer<typeof role>;
export type Key = z.infer<typeof key>;
export type AuditEntry = z.infer<typeof auditEntry>;
export type DashboardSession = z.infer<typeof dashboardSession>;

export function roleCovers(held: Role, needed: Role): boolean {
  return role.options.indexOf(held) >= role.options.indexOf(needed);
}
