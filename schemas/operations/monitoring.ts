import { z } from "zod";
import { fleetStatus, inspection, statechart } from "../entities/monitoring.ts";
import { id } from "../fields.ts";
import type { ControllerOperations } from "./define.ts";

export const monitoringOperations = {
  "fleet/status": {
    summary: "Count hosts, devices and tasks by state, and say what needs attention.",
    role: "viewer",
    request: z.object({}),
    result: fleetStatus,
  },
  "fleet/inspect": {
    summary: "Explain a host, device or task: its state, the events that it accepts, what blocks it, and its timeline.",
    role: "viewer",
    request: z.object({ reference: z.string().min(1).max(512).describe("An id, the start of one, or a name.") }),
    result: inspection,
  },
  "fleet/machines": {
    summary: "List the state machines that the server runs.",
    role: "viewer",
    request: z.object({}),
    result: z.object({ items: z.array(statechart) }),
  },
  "simulation/remove": {
    summary:
      "Delete up to 1,000 of the hosts that `muster simulate` made, with their devices. No other host is touched.",
    role: "admin",
    audited: true,
    request: z.object({ run: id.optional().describe("Only those of one run of the command.") }),
    result: z.object({ removed: z.int(), more: z.boolean() }),
  },
} as const satisfies ControllerOperations;
