import { z } from "zod";
import { sha256 } from "../entities/task.ts";
import { id, time } from "../fields.ts";
import type { ControllerOperations } from "./define.ts";
import { page, pageRequest } from "./paging.ts";

const caStatus = z.object({
  fingerprint: sha256.describe("Of the newest CA, which new tokens and profiles carry."),
  rotation: z
    .object({ old_fingerprint: sha256, started_at: time, retired_at: time.nullable() })
    .nullable()
    .describe("The latest one. It is under way until `retired_at` is set."),
  servers_behind: z.array(z.string()).describe("The addresses of running servers that have not saved the newest CA."),
});

const dependent = z.object({
  id,
  name: z.string().nullable(),
  reason: z.enum(["offline", "agent_too_old", "updating", "old_profile", "old_join_string"]),
});

export type CaStatus = z.infer<typeof caStatus>;
export type CaDependent = z.infer<typeof dependent>;

export const caOperations = {
  "ca/rotate": {
    summary: "Make a new CA, and start to hand it out. While a rotation is under way, this changes nothing.",
    role: "admin",
    audited: true,
    request: z.object({}),
    result: caStatus.extend({ started: z.boolean().describe("Whether this request began the rotation.") }),
  },
  "ca/status": {
    summary: "Describe the fleet's CA and its latest rotation.",
    role: "admin",
    request: z.object({}),
    result: caStatus,
  },
  "ca/list": {
    summary: "List the hosts, keys or unspent tokens that still depend on an old CA.",
    role: "admin",
    request: pageRequest.extend({ kind: z.enum(["hosts", "keys", "tokens"]) }),
    result: page(dependent),
  },
  "ca/retire": {
    summary: "End the old CA for good. Unless forced, it is refused while a host or a server lacks the new one.",
    role: "admin",
    audited: true,
    request: z.object({ force: z.boolean().default(false) }),
    result: caStatus,
  },
  "ca/report": {
    summary: "Say which CA the caller's stored profile holds, and get the newest.",
    role: "viewer",
    request: z.object({ fingerprint: sha256 }),
    result: z.object({ certificate: z.string() }),
  },
} as const satisfies ControllerOperations;
