import { z } from "zod";
import { id, time } from "../fields.ts";
import { hostProblems } from "./host-problem.ts";
import { hostUpgrade } from "./upgrade.ts";

const labels = z.record(z.string(), z.string());
const removableLabels = z.array(z.string()).describe("The keys of the labels that an operator set on it.");

export const historyEntry = z.object({
  at: time,
  event: z.string().describe("The state machine's event."),
  from: z.string().nullable().describe("The state left; null at creation."),
  to: z.string(),
  cause: z.string(),
  by: z.string().describe("The id of the key or host that caused it, or `server`."),
});

const tracked = {
  created_at: time,
  revision: z.int().describe("Rises with every change."),
  history: z.array(historyEntry).describe("The most recent transitions, oldest first."),
};

export const hostState = z.enum(["pending", "active", "draining", "revoked"]);

export const host = z.object({
  host_id: id,
  name: z.string(),
  labels,
  removable_labels: removableLabels,
  state: hostState,
  online: z.boolean(),
  last_seen_at: time
    .nullable()
    .describe(
      "When it was last heard; null if it has never connected. On a fleet topic: as of its last change of presence.",
    ),
  hostname: z.string().nullable().describe("As the host reported it when it joined."),
  hardware_serial: z.string().nullable().describe("As the host reported it when it joined."),
  address: z.string().describe("The address that the host last connected from."),
  conflict: z
    .object({ address: z.string(), at: time })
    .nullable()
    .describe("A second machine recently tried to connect with this host's identity."),
  rotation_requested: z.boolean(),
  agent_version: z.string().nullable().describe("As the host last reported it."),
  upgrade: hostUpgrade,
  config_digest: z.string().nullable().describe("The SHA-256 of the config that is in force; null with no file."),
  config_error: z.string().nullable().describe("Why the current config file could not be loaded."),
  problems: hostProblems.describe("What is wrong with the host, as it last reported."),
  ...tracked,
});

export const deviceState = z.enum(["enrolled", "quarantined", "retired"]);

/** Why an agent holds one device's work back for a while. */
export const deviceDelay = z.enum(["health_check", "host_fault"]);

/** Marks what is worked out for each request, and so is on no fleet topic. */
const ON_REQUEST = "Given by `devices/get`, `devices/list`, `devices/resolve` and `fleet/inspect`.";

const holder = z.object({
  reserved: z.boolean().describe("A reservation holds it, rather than a task."),
  task_id: id.optional().describe("This and the rest are left out if the work is outside the caller's pools."),
  action: z.string().optional(),
  key_id: id.optional(),
  name: z.string().optional().describe("The key's name."),
  until: time.optional().describe("When the reservation ends, if it has a fixed time or its host has a limit."),
  role: z.string().optional().describe("Its role in a reservation of several devices."),
});

const blocker = z.object({
  reason: z.enum(["removed", "host_pending", "host_draining", "host_revoked", "host_problem", ...deviceDelay.options]),
  message: z.string(),
});

export const device = z.object({
  device_id: id,
  host_id: id,
  local_ref: z.string(),
  name: z.string(),
  driver: z.object({ type: z.string(), metadata: z.record(z.string(), z.unknown()).optional() }),
  labels: labels.describe("All that a selector sees: the device's labels and its host's."),
  removable_labels: removableLabels,
  actions: z.array(z.string()),
  recovery_actions: z.array(z.string()),
  services: z.array(z.string()).optional().describe("The names of its TCP services. Only its host has the addresses."),
  state: deviceState,
  online: z.boolean(),
  fault: z.string().nullable().describe("Why an attached device cannot be used."),
  quarantine: z.object({ reason: z.string(), by: z.string() }).nullable(),
  holder: holder.optional().describe(`The work that has it now. ${ON_REQUEST}`),
  blocked: blocker.optional().describe(`Why it takes no work, whatever its own state and presence. ${ON_REQUEST}`),
  reservation_limit_ms: z.int().optional().describe("The longest that its host lets one reservation last."),
  moved_from: id.optional().describe("The absent device whose serial or declared name it had when it appeared."),
  replaces: z.array(id).optional().describe("The devices that it has replaced, by `devices/replace`."),
  replaced_by: id.optional(),
  ...tracked,
});

export const token = z.object({
  token_id: id,
  state: z.enum(["unused", "used", "expired", "cancelled"]),
  labels,
  recovers: id.nullable().describe("For a recovery token: the host whose identity it transfers."),
  used_by: id.nullable(),
  created_at: time,
  created_by: z.string(),
  expires_at: time,
});

export type HistoryEntry = z.infer<typeof historyEntry>;
export type HostState = z.infer<typeof hostState>;
export type Host = z.infer<typeof host>;
export type DeviceState = z.infer<typeof deviceState>;
export type Device = z.infer<typeof device>;
export type DeviceDelay = z.infer<typeof deviceDelay>;
export type DeviceHolder = z.infer<typeof holder>;
export type DeviceBlocker = z.infer<typeof blocker>;
export type Token = z.infer<typeof token>;

/** One of the servers. Its HTTP port is on the same machines as its MQTT URLs. */
export const serverAddress = z.object({ urls: z.array(z.string()), http_port: z.int() });

export type ServerAddress = z.infer<typeof serverAddress>;
