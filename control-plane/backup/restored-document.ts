import { BSON } from "mongodb";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import type { DeviceRecord } from "../model/device.ts";
import { loseHost } from "../model/device-changes.ts";
import { type HostRecord, stepHost } from "../model/host.ts";
import { abandonUploads } from "../model/upload-changes.ts";
import { isRunning, type WorkRecord } from "../model/work.ts";
import { andThen, lose, requestStop } from "../model/work-changes.ts";
import { applied, type Change, type Entity } from "../storage/entity.ts";
import { FORMAT_VERSION, upgradeDocument } from "../storage/migrations.ts";
import type { Manifest } from "./archive.ts";

const RESTORED = { cause: "the server was restored from a backup", by: "server" };

/** A running attempt is given up at once: its host may have finished it long ago, and if not is told to stop it. */
function cancel(task: WorkRecord): Change<WorkRecord> | undefined {
  const stop = isRunning(task)
    ? lose({ ...task, stop: { cause: "cancelled" } })
    : requestStop(task, "cancelled", "server");
  const change = andThen(task, stop, abandonUploads);
  return change && { ...change, history: (change.history ?? []).map((entry) => ({ ...entry, ...RESTORED })) };
}

/** Whether `cancel` has nothing to do, as for nearly every task. Decoding one takes many times longer than this. */
function isOver(task: Uint8Array): boolean {
  const bytes = Buffer.from(task.buffer, task.byteOffset, task.length);
  let final = false;
  for (const [, nameAt, nameLength, at, length] of BSON.onDemand.parseToElements(bytes)) {
    const is = (name: string): boolean =>
      name.length === nameLength && bytes.toString("latin1", nameAt, nameAt + nameLength) === name;
    if (is("held_devices") || is("upload_expires_at")) return false;
    // A string is its length, its text and a zero.
    if (is("state")) final = isFinal(bytes.toString("latin1", at + 4, at + length - 1));
  }
  return final;
}

function disconnect(host: HostRecord, backedUpAt: Date): Change<HostRecord> | undefined {
  const change = stepHost(host, "disconnect", RESTORED);
  return change && { ...change, last_seen_at: backedUpAt, conflict: undefined };
}

type Decide = (entity: never, backedUpAt: Date) => Change<Entity> | undefined;

type Converted = { bson: Uint8Array; cancelled: boolean };

const decisions = new Map<string, Decide>([
  ["tasks", cancel],
  ["devices", (device: DeviceRecord) => loseHost(device, RESTORED)],
  ["hosts", disconnect],
]);

/** A document as it is to be restored: in today's format, a task ended, and a host or device offline. */
export function restoredDocument(collection: string, bson: Uint8Array, manifest: Manifest): Converted {
  const decide = decisions.get(collection);
  const current = manifest.database_format === FORMAT_VERSION;
  if (current && (!decide || (collection === "tasks" && isOver(bson)))) return { bson, cancelled: false };
  // Without promotion, each number keeps its type.
  const stored = BSON.deserialize(bson, { promoteValues: decide !== undefined });
  const doc = upgradeDocument(collection, stored, manifest.database_format);
  const change = doc.state && decide?.(doc as never, manifest.created_at);
  const restored = change ? applied(doc as Entity, change) : doc;
  return { bson: BSON.serialize(restored, { ignoreUndefined: true }), cancelled: change?.state === "cancelled" };
}
