import { z } from "zod";
import { printable } from "../fields.ts";

/** A build of Muster. Its version ends in the start of its digest, so that two builds never share one. */
export const release = z.object({
  version: z.string().regex(/^\d[\w.-]{0,40}\+[0-9a-f]{12}$/),
  sha256: z
    .string()
    .regex(/^[0-9a-f]{64}$/)
    .describe("Of its archive, uncompressed."),
});

/** Undefined for an agent that can upgrade itself. One whose version names no build cannot, and refuses `remote_upgrade`. */
export function reinstallAdvice(agentVersion: string | null | undefined): string | undefined {
  if (!agentVersion || release.shape.version.safeParse(agentVersion).success) return undefined;
  return "Its agent is too old to upgrade itself. Run the line from `muster installer --agent` on it.";
}

const requestId = z.string().regex(/^[\w-]{1,64}$/);

/** Asks a host for a release. The id tells a new request from one that has failed before. */
export const upgradeRequest = release.extend({ id: requestId });

/** What an agent says of upgrades. */
export const upgradeReport = z.object({
  allowed: z.boolean().describe("The host's own config lets the server upgrade its agent."),
  failure: z.object({ id: requestId, message: printable(1, 512) }).optional(),
});

export const hostUpgrade = z.object({
  allowed: upgradeReport.shape.allowed,
  requested: z.string().nullable().describe("The version that it has been asked for, until it has that or has failed."),
  failure: z.string().nullable().describe("Why its last upgrade failed."),
});

export type Release = z.infer<typeof release>;
export type UpgradeRequest = z.infer<typeof upgradeRequest>;
export type UpgradeReport = z.infer<typeof upgradeReport>;
export type HostUpgrade = z.infer<typeof hostUpgrade>;
