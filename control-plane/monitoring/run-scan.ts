import type { Collection, Document } from "mongodb";
import { resultOf } from "../../schemas/entities/stats.ts";
import type { FailureCause } from "../../schemas/entities/work-constants.ts";
import type { WorkRecord } from "../model/work.ts";
import type { RunBatch } from "./run-tally.ts";

/** Keeps a batch within MongoDB's largest document. */
const WAITS_PER_BATCH = 500_000;

export interface Scan {
  /** The field of a task, or of its attempt, that runs are grouped by. */
  field: "attempts.device_id" | "action" | "submitter";
  from: Date;
  to: Date;
  /** Conditions on tasks. */
  visible: Document[];
  /** If given, only the runs on these devices count. */
  deviceIds: string[] | undefined;
}

interface Found {
  _id: {
    value: string;
    cause?: FailureCause;
    holderExitCode?: number;
    earlier?: boolean;
    inside?: boolean;
    retry: boolean;
  };
  runs: number;
  busyMs: number;
  waitsMs: number[];
}

/**
 * Sums the runs of some tasks in the database, by the value of a field. It takes a few microseconds a task, most of them
 * for reading it, so every expression here counts. With `mayBeEarlier`, runs that began before the period are allowed for.
 */
export async function* scanRuns(
  tasks: Collection<WorkRecord>,
  { field, from, to, visible, deviceIds }: Scan,
  ids: Document,
  mayBeEarlier: boolean,
): AsyncGenerator<[value: string, RunBatch]> {
  const start = "$attempts.started_at";
  const kept = {
    ...(deviceIds && { "attempts.device_id": { $in: deviceIds } }),
    ...(mayBeEarlier && { "attempts.ended_at": { $not: { $lt: from } } }),
  };
  const _id = {
    value: `$${field}`,
    cause: "$attempts.cause",
    holderExitCode: "$holder_exit_code",
    inside: { $toBool: "$reservation" },
    retry: { $toBool: "$index" },
    ...(mayBeEarlier && { earlier: { $lt: [start, from] } }),
  };
  const busyMs = {
    $subtract: [{ $ifNull: ["$attempts.ended_at", to] }, mayBeEarlier ? { $max: [start, from] } : start],
  };
  const waitMs = { $subtract: [start, { $ifNull: ["$queued_at", "$created_at"] }] };
  const sums = {
    runs: { $sum: 1 },
    busyMs: { $sum: busyMs },
    waitsMs: { $firstN: { input: waitMs, n: WAITS_PER_BATCH } },
  };
  const pipeline = [
    { $match: { $and: [{ _id: ids }, ...visible] } },
    { $unwind: { path: "$attempts", includeArrayIndex: "index" } },
    { $match: kept },
    { $group: { _id, ...sums } },
  ];
  for await (const found of tasks.aggregate<Found>(pipeline, { hint: "_id_", batchSize: 10_000 })) {
    const { value, cause, holderExitCode, earlier, inside, retry } = found._id;
    yield [
      value,
      {
        result: resultOf(cause ?? undefined, holderExitCode),
        runs: earlier ? 0 : found.runs,
        // A run inside a reservation uses that reservation's time, and does not wait in the queue.
        busyMs: inside ? 0 : found.busyMs,
        waitsMs: earlier || inside || retry ? [] : found.waitsMs,
      },
    ];
  }
}
