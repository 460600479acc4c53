import { z } from "zod";
import { reservation, reservationState } from "../entities/reservation.ts";
import { assignment } from "../entities/task.ts";
import { anyOf, oneOf, requiring } from "../field-rules.ts";
import { boundedMap, id, labelKey, labels, opaque, roleName } from "../fields.ts";
import { limits } from "../limits.ts";
import type { ControllerOperations, Operations } from "./define.ts";
import { page, pageRequest } from "./paging.ts";
import { leaseSpan, oneLease, oneTask, selector, span, waitMs } from "./tasks.ts";

const target = {
  device_id: id.optional(),
  selector: selector.optional().describe("With no pool named: `pool=default`."),
};

const role = z
  .strictObject(target)
  .apply(requiring({ "Give either device_id or selector.": oneOf("device_id", "selector") }));

export const hostReservationOperations = {
  "reservations/claim": {
    summary:
      "Ask for the next task inside a reservation, as an ordinary assignment. The first call grants the reservation.",
    request: oneLease.extend({
      wait_ms: waitMs,
      serving: id.optional().describe("The lease of a run that serves a port. It goes on, and gives up its turn."),
    }),
    result: z.object({ assignment: assignment.nullable() }),
  },
} as const satisfies Operations;

export const controllerReservationOperations = {
  "reservations/create": {
    summary:
      "Queue for the sole use of a device, or of several. A reservation is a task, and `tasks/keepalive` renews its client.",
    role: "runner",
    request: z
      .object({
        ...target,
        roles: boundedMap(roleName, role, limits.roles)
          .refine((roles) => Object.keys(roles).length > 0, "must have a role")
          .meta({ minProperties: 1 })
          .optional()
          .describe("Reserve a different device for each role, all at once or not at all."),
        same_host: z.boolean().optional().describe("The roles' devices must be on one host."),
        same: labelKey.optional().describe("The roles' devices must have this label, with one value."),
        for_ms: span.optional().describe("End it this long after it is first held."),
        client_lease_ms: leaseSpan.optional().describe("End it if `tasks/keepalive` stops for this long."),
        waiting_lease_ms: leaseSpan.optional().describe("Like `client_lease_ms`, but only until it is held."),
        runs_command: z
          .literal(true)
          .optional()
          .describe("It is held for a command, so running out of time is a failure."),
        keep_console: z.boolean().optional().describe("If false, what the devices print is not stored in its log."),
        lease_ms: leaseSpan.default(60_000).describe("How long its host may be silent."),
        priority: z.int().default(0),
        labels: labels.default({}),
        start_within_ms: span.optional(),
        idempotency_key: opaque(1, 256).optional(),
        require_match: z.boolean().default(false),
      })
      .refine(({ roles, same_host, same }) => roles || !(same_host || same), {
        error: "same_host and same need roles.",
      })
      .apply(
        requiring({
          "Give either device_id or selector, or roles for several devices.": oneOf("device_id", "selector", "roles"),
          "Give for_ms, client_lease_ms or both.": anyOf("for_ms", "client_lease_ms"),
        }),
      ),
    result: reservation,
    unrepeatable: (fields) => !("idempotency_key" in fields && fields.idempotency_key),
  },
  "reservations/get": {
    summary: "Read a reservation, or wait for it to leave a state.",
    role: "viewer",
    request: oneTask.extend({ while_state: reservationState.optional(), wait_ms: waitMs }),
    result: reservation,
  },
  "reservations/list": {
    summary: "List the reservations that have not ended. With a device or a selector, those that hold such a device.",
    role: "viewer",
    request: pageRequest.extend({
      device_id: id.optional(),
      selector: selector.optional(),
      own: z.boolean().optional().describe("Only those of the calling key."),
    }),
    result: page(reservation),
  },
  "reservations/extend": {
    summary: "Keep a reservation until at least `for_ms` from now. Only its holder can.",
    role: "runner",
    audited: true,
    request: oneTask.extend({ for_ms: span }),
    result: reservation,
  },
  "reservations/release": {
    summary: "End a reservation, with its consoles and runs.",
    role: "runner",
    audited: true,
    request: oneTask.extend({
      take_back: z.boolean().default(false).describe("For an admin: end another key's."),
      exit_code: z.int().optional().describe("The holder's exit code. If it is not 0, the reservation's task fails."),
    }),
    result: reservation,
  },
  "streams/locate": {
    summary: "List the addresses for a WebSocket to the console or forwarded port of the caller's running task.",
    role: "runner",
    request: oneTask,
    result: z.object({
      places: z
        .array(z.object({ host: z.string().nullable(), http_port: z.int() }))
        .describe("Nearest to the device first. A null host stands for the address of this connection."),
    }),
  },
} as const satisfies ControllerOperations;
