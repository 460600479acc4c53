import { z } from "zod";
import { fleetStatus, inspection, statechart } from "../insight.ts";
import type { ControllerOperations } from "./define.ts";

export const insightOperations = {
  "fleet/status": {
    summary: "Count hosts, devices and tasks by state, and say what needs attention.",
    role: "viewer",
    request: z.object({}),
    result: fleetStatus,
  },
  "fleet/inspect": {
    summary: "Explain a host, device or task: its state, what would move it, what is in its way, and its timeline.",
    role: "viewer",
    request: z.object({ reference: z.string().min(1).max(512).describe("An id, the start of one, or a name.") }),
    result: inspection,
  },
  "fleet/machines": {
    summary: "Give the state machines that the server runs.",
    role: "viewer",
    request: z.object({}),
    result: z.object({ items: z.array(statechart) }),
  },
} as const satisfies ControllerOperations;
