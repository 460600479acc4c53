import type { HostUpgrade, UpgradeReport, UpgradeRequest } from "../../schemas/entities/upgrade.ts";

/** Absent from a host that allows no upgrade, and has had none fail. */
export interface UpgradeRecord {
  allowed?: true;
  /** The last request, until the agent reports its version. With a `failure` it is no longer open. */
  request?: UpgradeRequest;
  failure?: string;
}

const NOT_ALLOWED = "The host's config no longer allows upgrades.";

export function openUpgradeRequest(upgrade: UpgradeRecord | undefined): UpgradeRequest | undefined {
  return upgrade?.failure ? undefined : upgrade?.request;
}

/**
 * The record after an agent has described itself. An agent on trial can still be rolled back, so it sends no report,
 * which leaves a request as it is. A failure is forgotten once the host has got another version some other way.
 */
export function upgradeAfterReport(
  host: { upgrade?: UpgradeRecord; agent_version?: string },
  agentVersion: string,
  report: UpgradeReport | undefined,
): UpgradeRecord | undefined {
  const before = host.upgrade?.failure && host.agent_version !== agentVersion ? undefined : host.upgrade;
  const request = before?.request;
  if (!report) return request ? before : undefined;
  const allowed = report.allowed ? ({ allowed: true } as const) : undefined;
  if (!request || request.version === agentVersion) return allowed;
  const reported = report.failure?.id === request.id ? report.failure.message : undefined;
  const failure = before.failure ?? reported ?? (allowed ? undefined : NOT_ALLOWED);
  return { ...allowed, request, ...(failure && { failure }) };
}

export function upgradeView(upgrade: UpgradeRecord | undefined): HostUpgrade {
  return {
    allowed: upgrade?.allowed ?? false,
    requested: openUpgradeRequest(upgrade)?.version ?? null,
    failure: upgrade?.failure ?? null,
  };
}
