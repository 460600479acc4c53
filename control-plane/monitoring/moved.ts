import type { Concern } from "../../schemas/entities/monitoring.ts";
import { DEFAULT_POOL } from "../../schemas/selector.ts";
import type { DeviceRecord } from "../model/device.ts";
import { type Viewer, visibleTo } from "../model/operator.ts";
import type { TaskServices } from "../tasks/index.ts";
import { concernOf, EXAMPLES } from "./concerns.ts";

type Moved = DeviceRecord & { old: DeviceRecord };

const IN_FLEET = { $ne: "retired" };
const poolOf = (labels: string): object => ({ $ifNull: [`${labels}.pool`, DEFAULT_POOL] });

function describeMove({ _id, moved, old }: Moved): string {
  const carried = moved?.quarantine === undefined ? "" : ", and was given its quarantine";
  const advice = `If it is the same board: \`muster devices replace ${old._id} ${_id}\`.`;
  return `It has the ${moved?.by} of the absent ${old.name} of host ${old.host_id}${carried}. ${advice}`;
}

/** Devices that seem to be an absent one of their pool, until either is retired or the absent one is back. */
export async function movedDevices({ devices }: TaskServices, viewer: Viewer): Promise<Concern> {
  const [found] = await devices.collection
    .aggregate<{ first: Moved[]; all: { count: number }[] }>([
      { $match: { $and: [{ "moved.from": { $exists: true }, "state.admission": IN_FLEET }, ...visibleTo(viewer)] } },
      {
        $lookup: { from: devices.collection.collectionName, localField: "moved.from", foreignField: "_id", as: "old" },
      },
      { $unwind: "$old" },
      {
        $match: {
          "old.state.presence": "offline",
          "old.state.admission": IN_FLEET,
          $expr: {
            $and: [
              { $eq: [poolOf("$labels"), poolOf("$old.labels")] },
              // Of a move and its way back, only the later counts.
              { $or: [{ $ne: ["$old.moved.from", "$_id"] }, { $lt: ["$old.moved.at", "$moved.at"] }] },
            ],
          },
        },
      },
      { $facet: { first: [{ $limit: EXAMPLES }], all: [{ $count: "count" }] } },
    ])
    .toArray();
  const examples = (found?.first ?? []).map((each) => ({ id: each._id, name: each.name, detail: describeMove(each) }));
  const type = { concern: "moved", kind: "device", severity: "warning", text: "that may have moved" } as const;
  return concernOf(type, examples, found?.all[0]?.count ?? 0);
}
