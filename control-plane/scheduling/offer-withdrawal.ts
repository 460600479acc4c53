import type { Lease } from "../model/work.ts";
import { withdraw } from "../model/work-changes.ts";
import { batched } from "../storage/batcher.ts";
import type { OpenTasks } from "./open-tasks.ts";

export type WithdrawOffers = (hostOrDeviceId: string) => Promise<unknown>;

/**
 * Withdraws the open offers to a host or device. Call it after storing an operator's change, and before replying. Each
 * earlier offer has then either started or been withdrawn, and each later one is checked against the change.
 */
export function offerWithdrawal(tasks: OpenTasks): WithdrawOffers {
  const offersTo = batched(async (ids: string[], signal) => {
    const $or = [{ "lease.host_id": { $in: ids } }, { "lease.device_id": { $in: ids } }];
    const found = await tasks.store.collection
      .find<{ _id: string; lease: Lease }>({ state: "offered", $or }, { projection: { lease: 1 }, signal })
      .toArray();
    return ids.map((id) => found.filter(({ lease }) => lease.host_id === id || lease.device_id === id));
  });
  return async (id) =>
    Promise.all(
      (await offersTo(id)).map(({ _id, lease }) =>
        tasks.update(_id, (task) =>
          task.lease?.lease_id === lease.lease_id
            ? withdraw(task, "An operator changed the device or its host.")
            : undefined,
        ),
      ),
    );
}
