import type { IndexDescription } from "mongodb";
import type { Host } from "../../schemas/entities/fleet.ts";
import type { HostProblem } from "../../schemas/entities/host-problem.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { Labels } from "../../schemas/fields.ts";
import { type Audience, EVERY_SERVER } from "../storage/audience.ts";
import type { Change, Entity } from "../storage/entity.ts";
import type { EntityStore } from "../storage/entity-store.ts";
import { type HostEventType, type HostStateValue, hostLifecycle } from "./host-machine.ts";
import { type UpgradeRecord, upgradeView } from "./host-upgrade.ts";
import { type Labelled, mergeLabels } from "./labels.ts";
import type { Cause } from "./lifecycle.ts";

export interface HostLabelLayers {
  own_labels: Labels;
  token_labels: Labels;
  operator_labels: Labels;
}

export interface HostRecord extends Entity, Labelled, HostLabelLayers {
  state: HostStateValue;
  instance_id: string;
  secret_digest: string;
  /** The ids of the tokens that this host spent. Only ever added to. */
  tokens?: string[];
  name: string;
  hostname?: string;
  hardware_serial?: string;
  address: string;
  /** Until a host is admitted, its name is only its own claim. */
  admitted_at?: Date;
  /** Counts connections. A write on behalf of an older one changes nothing. */
  connection: number;
  /** What the agent calls its newest connection. Its next login may name it, to replace it at once. */
  connection_id?: string;
  server_id?: string;
  /** That server has closed the newest connection, and so keeps no copy. */
  disconnected?: true;
  /** While it is online this is not kept up to date: see hosts/last-heard.ts. */
  last_seen_at?: Date;
  conflict?: { address: string; at: Date };
  /** A possible duplicate of this host that connected to another server. Cleared when the real host answers a probe. */
  challenger?: { id: string; address: string };
  rotation_requested?: true;
  agent_version?: string;
  upgrade?: UpgradeRecord;
  config_digest?: string;
  /** Read these two with `problemsOf`. Neither is ever empty. */
  problems?: HostProblem[];
  config_error?: string;
  /** The revision at which the labels changed, until every device has inherited them. */
  relabelling?: number;
}

export type HostStore = EntityStore<HostRecord>;

export const hostIndexes: IndexDescription[] = [
  { key: { instance_id: 1 }, unique: true, sparse: true },
  { key: { tokens: 1 }, unique: true, sparse: true },
  { key: { name: 1 } },
  // For pages in the order of names.
  { key: { name: 1, _id: 1 }, collation: { locale: "en", numericOrdering: true } },
  { key: { tags: 1, _id: 1 } },
  { key: { "state.admission": 1, _id: 1 } },
  { key: { "state.presence": 1, _id: 1 } },
  { key: { conflict: 1 }, sparse: true },
  { key: { "problems.kind": 1 }, sparse: true },
  { key: { config_error: 1 }, sparse: true },
  { key: { agent_version: 1 }, sparse: true },
  { key: { "upgrade.failure": 1 }, sparse: true },
  { key: { relabelling: 1 }, sparse: true },
];

/** A revoked host may have transfers and streams on any server. Otherwise only the one with its connection caches it. */
export function hostAudience({ server_id, disconnected }: HostRecord, change?: Change<HostRecord>): Audience {
  if (change?.state?.admission === "revoked") return EVERY_SERVER;
  return disconnected ? [] : [server_id];
}

export function hostLabels({ own_labels, token_labels, operator_labels }: HostLabelLayers): Labelled {
  return mergeLabels(own_labels, token_labels, operator_labels);
}

/** Replaces layers of labels, and marks in the same write that the devices have yet to follow. */
export function relabelHost(host: HostRecord, layers: Partial<HostLabelLayers>): Change<HostRecord> {
  return { ...layers, ...hostLabels({ ...host, ...layers }), relabelling: host.revision };
}

/** The change that an event makes, or undefined if the machine does not take it now. */
export function stepHost(host: HostRecord, type: HostEventType, cause: Cause): Change<HostRecord> | undefined {
  const change: Change<HostRecord> | undefined = hostLifecycle.step(host.state, { type }, cause);
  if (change && type === "approve") change.admitted_at = new Date();
  return change;
}

export function refuseIfRevoked(host: HostRecord): void {
  if (host.state.admission !== "revoked") return;
  throw new MusterError(
    "revoked",
    `Host ${host._id} has been revoked, which is final. To use the machine again, run \`muster agent reset\` on it ` +
      "and join it as a new host.",
  );
}

/** Finds the hosts for which `problemsOf` gives any. */
export const HAS_PROBLEMS = { $or: [{ "problems.kind": { $exists: true } }, { config_error: { $exists: true } }] };

export function problemsOf({ problems = [], config_error }: HostRecord): HostProblem[] {
  if (!config_error || problems.some(({ kind }) => kind === "config")) return problems;
  return [{ kind: "config", message: config_error, blocks_work: false }, ...problems];
}

/** Why a host takes no work, by its own account. */
export function blockingProblem({ problems }: Pick<HostRecord, "problems">): HostProblem | undefined {
  return problems?.find(({ blocks_work }) => blocks_work);
}

export function hostView(host: HostRecord): Host {
  const problems = problemsOf(host);
  return {
    host_id: host._id,
    name: host.name,
    labels: host.labels,
    removable_labels: Object.keys(host.operator_labels),
    state: host.state.admission,
    online: host.state.presence === "online",
    last_seen_at: host.last_seen_at?.toISOString() ?? null,
    hostname: host.hostname ?? null,
    hardware_serial: host.hardware_serial ?? null,
    address: host.address,
    conflict: host.conflict ? { address: host.conflict.address, at: host.conflict.at.toISOString() } : null,
    rotation_requested: host.rotation_requested ?? false,
    agent_version: host.agent_version ?? null,
    upgrade: upgradeView(host.upgrade),
    config_digest: host.config_digest ?? null,
    config_error: problems.find(({ kind }) => kind === "config")?.message ?? null,
    problems,
    created_at: host.created_at.toISOString(),
    revision: host.revision,
    history: host.history,
  };
}
