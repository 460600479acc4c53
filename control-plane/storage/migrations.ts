import type { Db, Document } from "mongodb";
import { moveFilesOutOfGridFs } from "./gridfs-migration.ts";

/** What changes in the database from one format to the next. */
export interface Migration {
  /** The format that it leads to. */
  format: number;
  /** By collection. A server makes the indexes that it needs by itself. */
  droppedIndexes: Record<string, string[]>;
  /** By collection. `filter` finds each document that needs `upgrade`, which must leave any other as it is. */
  documents: Record<string, { filter: Document; upgrade(doc: Document): Document }>;
  /** What cannot be done a document at a time. It must be safe to repeat. */
  convert?(db: Db): Promise<void>;
}

function format2State({ action, state }: Document, stopping: unknown): string {
  if (state !== "running") return state;
  if (action === "reserve") return stopping ? "ending" : "held";
  return stopping ? "stopping" : "running";
}

/** Oldest first. A released one is never edited, and none imports today's model, which goes on changing. */
export const migrations: Migration[] = [
  {
    // Reservations have their own states, `stopping` and a fault are states, the lock is a list, and files are pieces.
    format: 2,
    convert: moveFilesOutOfGridFs,
    droppedIndexes: { tasks: ["held_device_1"], devices: ["fault_1"] },
    documents: {
      tasks: {
        filter: { held_device: { $exists: true } },
        upgrade: ({ held_device, stopping, ...task }) => ({
          ...task,
          state: format2State(task, stopping),
          ...(held_device && { held_devices: [held_device] }),
          ...(stopping && { stop: { cause: stopping } }),
        }),
      },
      devices: {
        filter: { fault: { $exists: true }, "state.presence": "online" },
        upgrade: (device) =>
          device.fault === undefined ? device : { ...device, state: { ...device.state, presence: "faulty" } },
      },
    },
  },
];

export const FORMAT_VERSION = (migrations.at(-1) as Migration).format;

/** A document of an older format, in today's. */
export function upgradeDocument(collection: string, doc: Document, from: number): Document {
  return migrations
    .filter(({ format }) => format > from)
    .reduce((older, { documents }) => documents[collection]?.upgrade(older) ?? older, doc);
}
