import { BSON, type Document } from "mongodb";
import type { DeviceRecord } from "../model/device.ts";
import { loseHost } from "../model/device-changes.ts";
import { type HostRecord, stepHost } from "../model/host.ts";
import { abandonUploads } from "../model/upload-changes.ts";
import { isRunning, type WorkRecord } from "../model/work.ts";
import { andThen, lose, requestStop } from "../model/work-changes.ts";
import { applied, type Change, type Entity } from "../storage/entity.ts";
import { upgradeDocument } from "../storage/migrations.ts";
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

function disconnect(host: HostRecord, backedUpAt: Date): Change<HostRecord> | undefined {
  const change = stepHost(host, "disconnect", RESTORED);
  return change && { ...change, last_seen_at: backedUpAt, conflict: undefined };
}

type Decide = (entity: never, backedUpAt: Date) => Change<Entity> | undefined;

type Converted = { doc: Document; cancelled: boolean };

const decisions = new Map<string, Decide>([
  ["tasks", cancel],
  ["devices", (device: DeviceRecord) => loseHost(device, RESTORED)],
  ["hosts", disconnect],
]);

/** A document as it is to be restored: in today's format, a task ended, and a host or device offline. */
export function restoredDocument(collection: string, bson: Uint8Array, manifest: Manifest): Converted {
  const decide = decisions.get(collection);
  // Without promotion, each number keeps its type.
  const stored = BSON.deserialize(bson, { promoteValues: decide !== undefined });
  const doc = upgradeDocument(collection, stored, manifest.database_format);
  const change = doc.state && decide?.(doc as never, manifest.created_at);
  return { doc: change ? applied(doc as Entity, change) : doc, cancelled: change?.state === "cancelled" };
}
