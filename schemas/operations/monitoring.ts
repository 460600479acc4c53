import { z } from "zod";
import { fleetStatus, inspection, statechart } from "../entities/monitoring.ts";
import { recentRun, stats, statsGrouping } from "../entities/stats.ts";
import { id } from "../fields.ts";
import { limits } from "../limits.ts";
import type { ControllerOperations } from "./define.ts";
import { selector } from "./tasks.ts";

const WEEK_MS = 7 * 86_400_000;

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
  "fleet/stats": {
    summary: "Count runs, failures and lab faults, with utilisation and queue wait, by device, pool, action or key.",
    role: "viewer",
    request: z.object({
      by: statsGrouping.default("device"),
      since_ms: z.int().min(1).max(limits.longestTaskMs).default(WEEK_MS).describe("The period, which ends now."),
      selector: selector.optional().describe("Only the runs on devices whose labels match."),
      intervals: z.int().min(1).max(60).optional().describe("Also give the total as a series of this many."),
    }),
    result: stats,
  },
  "devices/runs": {
    summary: "List how the last runs on some devices ended, oldest first. An unknown device has none.",
    role: "viewer",
    request: z.object({ device_ids: z.array(id).max(50), limit: z.int().min(1).max(50).default(20) }),
    result: z.object({ items: z.array(z.object({ device_id: id, runs: z.array(recentRun) })) }),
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
