import type { RecentRun } from "../../schemas/entities/stats.ts";
import { never, pause } from "../../system/async.ts";
import { call } from "./api.ts";
import { type Live, useLive } from "./live.ts";

/** Long enough for the rows of one screen to share a request. */
const GATHER_MS = 100;
const DEVICES_PER_REQUEST = 50;

interface Batch {
  ids: string[];
  answer: Promise<{ items: { device_id: string; runs: RecentRun[] }[] }>;
}

/** By the number of runs wanted: the request that is still taking devices. */
const gathering = new Map<number, Batch>();

function newBatch(limit: number): Batch {
  const ids: string[] = [];
  const answer = pause(GATHER_MS, never()).then(() => {
    if (gathering.get(limit)?.ids === ids) gathering.delete(limit);
    return call("devices/runs", { device_ids: ids, limit });
  });
  return { ids, answer };
}

async function runsOf(deviceId: string, limit: number): Promise<RecentRun[]> {
  const open = gathering.get(limit);
  const batch = open && open.ids.length < DEVICES_PER_REQUEST ? open : newBatch(limit);
  gathering.set(limit, batch);
  batch.ids.push(deviceId);
  return (await batch.answer).items.find(({ device_id }) => device_id === deviceId)?.runs ?? [];
}

/** A device's last runs, oldest first. */
export function useRuns(deviceId: string, limit: number): Live<RecentRun[]> {
  return useLive(() => runsOf(deviceId, limit), deviceId);
}
