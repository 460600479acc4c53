import pLimit from "p-limit";
import { type RecentRun, resultOf } from "../../schemas/entities/stats.ts";
import { canSee, type Viewer, visibleTo } from "../model/operator.ts";
import type { ReservationRecord } from "../model/work.ts";
import type { TaskServices } from "../tasks/index.ts";

/** Leaves most of the database's connections to the fleet. */
const fewAtATime = pLimit(4);

const projection = {
  action: 1,
  holder_exit_code: 1,
  ...Object.fromEntries(["device_id", "started_at", "ended_at", "cause"].map((field) => [`attempts.${field}`, 1])),
};

/** A device's last runs, oldest first. A device that the viewer cannot see has none, like one that does not exist. */
export function runsOf(
  { tasks, devices }: TaskServices,
  id: string,
  limit: number,
  viewer: Viewer,
): Promise<RecentRun[]> {
  return fewAtATime(async () => {
    const device = viewer.pools && (await devices.find(id));
    if (viewer.pools && !(device && canSee(viewer, device))) return [];
    const conditions = [{ "attempts.device_id": id }, ...visibleTo(viewer)];
    const { items } = await tasks.store.page(conditions, { limit, newestFirst: true, projection });
    const runs = items.flatMap((task) =>
      task.attempts
        .filter(({ device_id }) => device_id === id)
        .map(({ started_at, ended_at, cause }) => ({
          task_id: task._id,
          action: task.action,
          started_at: started_at.toISOString(),
          result: ended_at ? resultOf(cause, (task as ReservationRecord).holder_exit_code) : ("running" as const),
        })),
    );
    return runs.sort((one, other) => Date.parse(one.started_at) - Date.parse(other.started_at)).slice(-limit);
  });
}
