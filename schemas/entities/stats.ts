import { z } from "zod";
import { id, time } from "../fields.ts";
import type { FailureCause } from "./work-constants.ts";

export const statsGrouping = z.enum(["device", "pool", "action", "key"]);

export const runResult = z.enum(["running", "passed", "failed", "lab_fault", "cancelled"]);

const RESULTS: Record<FailureCause, RunResult> = {
  action: "failed",
  timeout: "failed",
  rejected: "failed",
  lab: "lab_fault",
  interrupted: "lab_fault",
  lease_lost: "lab_fault",
  not_started: "lab_fault",
  device_removed: "lab_fault",
  cancelled: "cancelled",
  client_gone: "cancelled",
};

/** What a reservation's command exits with to say that the lab failed it. */
const HOLDER_BLAMES_LAB = 125;

/** How an attempt that has ended counts. */
export function resultOf(cause: FailureCause | undefined, holderExitCode: number | undefined): RunResult {
  if (!cause) return "passed";
  return cause === "action" && holderExitCode === HOLDER_BLAMES_LAB ? "lab_fault" : RESULTS[cause];
}

const counts = {
  runs: z.int().describe("The attempts and reservations that started."),
  failures: z.int().describe("Those whose action or command failed, ran out of time or was refused."),
  lab_faults: z.int().describe("Those that the lab failed, interrupted or lost."),
  wait_median_ms: z.int().nullable().describe("From submission to the first attempt, to within 1%."),
  wait_p95_ms: z.int().nullable(),
};

export const figures = z.object({
  ...counts,
  busy_ms: z.int().describe("How long devices were held."),
  utilisation: z.number().describe("`busy_ms` over the devices' time in the fleet, from 0 to 1."),
});

export const stats = z.object({
  by: statsGrouping,
  from: time,
  to: time,
  items: z
    .array(figures.extend({ id: z.string(), name: z.string(), host_id: id.optional() }))
    .describe("The most failures and lab faults first, then the most runs."),
  omitted: z.int().describe("How many items did not fit. They count in `total`."),
  total: figures,
  series: z
    .array(z.object({ from: time, ...counts }))
    .optional()
    .describe("The total for each interval, by the time of submission."),
});

export const recentRun = z.object({ task_id: id, action: z.string(), started_at: time, result: runResult });

export type StatsGrouping = z.infer<typeof statsGrouping>;
export type RunResult = z.infer<typeof runResult>;
export type Figures = z.infer<typeof figures>;
export type Stats = z.infer<typeof stats>;
export type RecentRun = z.infer<typeof recentRun>;
