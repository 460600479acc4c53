import { z } from "zod";
import { device, deviceDelay, deviceState, hostState, serverAddress } from "../entities/fleet.ts";
import { hostProblems } from "../entities/host-problem.ts";
import { signatures } from "../entities/signature.ts";
import { sha256 } from "../entities/task.ts";
import { upgradeReport, upgradeRequest } from "../entities/upgrade.ts";
import { id, identifier, jsonObject, labels, name, opaque, printable, secret } from "../fields.ts";
import { limits } from "../limits.ts";
import type { StreamRequest } from "../protocol/stream.ts";
import type { Operations } from "./define.ts";
import { page, pageRequest } from "./paging.ts";
import { hostReservationOperations } from "./reservations.ts";
import { hostTaskOperations } from "./tasks.ts";

export const deviceStatus = z.enum(["ready", "busy", "absent", "fault", "removed"]);

export const hostOperations = {
  "devices/enroll": {
    summary: "Enroll a device, or update its description. The same reference always gets the same id.",
    request: z.object({
      local_ref: opaque(1, 256).describe("The host's own lasting name for the device."),
      driver: z.object({ type: identifier, metadata: jsonObject(limits.metadataBytes).optional() }),
      name: name.optional(),
      labels: labels.optional(),
      actions: z.array(identifier).max(limits.actionsPerDevice).optional(),
      recovery_actions: z
        .array(identifier)
        .max(limits.actionsPerDevice)
        .optional()
        .describe("Those of `actions` that may also run while the device is absent, faulty or quarantined."),
      signatures: signatures
        .optional()
        .describe("By action: its parameters and files. Every key of the pool can read them."),
      services: z.array(identifier).max(limits.actionsPerDevice).optional().describe("The names of its TCP services."),
      reservation_limit_ms: z.int().min(1).optional().describe("The host ends a reservation that lasts longer."),
    }),
    result: z.object({ device_id: id }),
  },
  "devices/list": {
    summary: "List this host's own devices.",
    request: pageRequest,
    result: page(device),
  },
  "devices/health": {
    summary:
      "Report a health check. A failure quarantines the device, and a pass ends any quarantine but an operator's.",
    request: z.object({ device_id: id, healthy: z.boolean(), message: printable(1, 512).optional() }),
    result: z.object({ state: deviceState }),
  },
  "server/info": {
    summary: "Get the HTTP port for file transfers. Its address is that of this connection.",
    request: z.object({}),
    result: z.object({ http_port: z.int() }),
  },
  heartbeat: {
    summary:
      "Report that the host is alive, and the status of all its devices. A device left out is offline. One that is `removed` from the host's config gets no recovery actions either.",
    request: z.object({
      devices: z
        .array(
          z.object({
            device_id: id,
            status: deviceStatus,
            fault: printable(1, 512).optional(),
            delay: deviceDelay.optional().describe("Why the host holds this device's work back for now."),
            in_use: z
              .literal(true)
              .optional()
              .describe("With `absent`: work has it, so this is no sign of a loose cable."),
          }),
        )
        .max(limits.devicesPerHost),
      ca: sha256
        .optional()
        .describe("The fingerprint of the CA that the host has saved. Send it first, and when it changes."),
    }),
    result: z.object({
      heartbeat_ms: z.int(),
      state: hostState,
      servers: z
        .array(serverAddress)
        .optional()
        .describe("In a cluster: all the servers. Sent in the first reply and whenever they change."),
      ca: z.string().optional().describe("The fleet's new CA, as PEM. Save it, and trust it in place of the old one."),
      rotate: z.literal(true).optional().describe("An operator has asked the host to rotate its secret."),
      upgrade: upgradeRequest
        .optional()
        .describe(
          "An operator wants this release here, until `describe` gives its version or a failure, or they cancel.",
        ),
    }),
  },
  describe: {
    summary:
      "Report the agent's version, config and problems, on connecting and on each change. Omitted fields are cleared.",
    request: z.object({
      agent_version: printable(1, 64),
      config_digest: sha256.optional().describe("Of the config that is in force."),
      problems: hostProblems.optional(),
      upgrade: upgradeReport.optional().describe("Left out while a new agent is on trial."),
      config_error: printable(1, 512).optional().describe("Short for a problem of the kind `config`."),
    }),
    result: z.object({}),
  },
  rotate: {
    summary: "Replace the host's secret. Save the new one first, and keep both until the reply arrives.",
    request: z.object({ secret }),
    result: z.object({}),
  },
  ...hostTaskOperations,
  ...hostReservationOperations,
} as const satisfies Operations;

/** What the server pushes on a host's `event` topic. A client ignores types that it does not know. */
export type HostEvent =
  /** Send a heartbeat now: the server suspects a duplicate host, or the reply has changed. */
  | { type: "probe" }
  /** Stop this attempt now, and report it. The next `renew` says the same. */
  | { type: "cancel"; task_id: string; lease_id: string }
  /** The holder of this lease's task is waiting. Open a WebSocket with the ticket. It is repeated until then. */
  | { type: "dial"; lease_id: string; ticket: string; open: StreamRequest };
