import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { DEVICE_RETIRED } from "../model/reservation-changes.ts";
import { membershipOf, UNFINISHED } from "../model/work.ts";
import { requestStop } from "../model/work-changes.ts";
import type { TaskServices } from "../tasks/index.ts";

/** Ends the reservations that hold a retired device, or wait for it by name. It asks the database, for other servers' latest. */
export async function endReservationsOn({ tasks }: TaskServices, deviceId: string, by: string): Promise<void> {
  const $or = [{ held_devices: deviceId }, { device_id: deviceId }, { "roles.device_id": deviceId }];
  for await (const found of tasks.store.collection.find({ ...UNFINISHED, action: RESERVE, $or })) {
    const id = membershipOf(found)?.group ?? found._id;
    await tasks.update(id, (task) => requestStop(task, "cancelled", by, DEVICE_RETIRED));
  }
}
