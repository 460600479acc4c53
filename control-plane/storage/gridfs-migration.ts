import type { Db, GridFSFile, ObjectId } from "mongodb";
import { MusterError, Problem } from "../../schemas/errors.ts";
import { formatBytes } from "../../schemas/text.ts";
import { FileStore } from "./file-store.ts";
import { reportUnlessOutage } from "./outages.ts";

/** For the journal, and for what MongoDB has not written out yet. */
const SPARE_BYTES = 512 * 1024 * 1024;
/** Small files are moved this many bytes at a time between two looks at the disk. */
const STEP_BYTES = 32 * 1024 * 1024;

/** A full disk would stop mongod. Deleted chunks give their space back only when their collection is compacted. */
async function requireRoom(db: Db, bytes: number): Promise<void> {
  const freeBytes = async (): Promise<number> => {
    const stats = await db.command({ dbStats: 1 }).catch(reportUnlessOutage);
    return stats?.fsTotalSize > 0 ? Number(stats?.fsTotalSize) - Number(stats?.fsUsedSize) : Infinity;
  };
  if ((await freeBytes()) >= bytes + SPARE_BYTES) return;
  await db.admin().command({ fsync: 1 }).catch(reportUnlessOutage);
  await db.command({ compact: "fs.chunks", force: true }).catch(reportUnlessOutage);
  const free = await freeBytes();
  if (free >= bytes + Math.min(SPARE_BYTES, 2 * bytes)) return;
  throw new Problem(
    `The database's files are being moved to format 2, and its disk has only ${formatBytes(free)} free. ` +
      `Make ${formatBytes(bytes + SPARE_BYTES)} free there, and try again. Nothing is lost.`,
  );
}

/**
 * Moves format 1's files out of GridFS, one at a time, so that it needs little spare room and goes on where it was
 * killed. Another server may be moving the same files.
 */
export async function moveFilesOutOfGridFs(db: Db): Promise<void> {
  const files = db.collection<GridFSFile>("fs.files");
  const chunks = db.collection<{ files_id: ObjectId; data: Buffer }>("fs.chunks");
  const store = await FileStore.open(db);
  // A restore has not made GridFS's index.
  if (await files.findOne()) await chunks.createIndex({ files_id: 1, n: 1 }, { unique: true });

  async function* contentOf(files_id: ObjectId): AsyncIterable<Buffer> {
    for (let n = 0; ; n++) {
      const chunk = await chunks.findOne({ files_id, n }, { promoteBuffers: true });
      if (!chunk) return;
      yield chunk.data;
    }
  }

  let room = 0;
  for (let file = await files.findOne(); file; file = await files.findOne()) {
    const { _id, filename: sha256 } = file;
    const { owner, used_at } = file.metadata as { owner: string; used_at: Date };
    const moved = await store.records.updateMany({ owner, sha256, state: "stored" }, { $max: { used_at } });
    if (moved.matchedCount === 0) {
      if (room < file.length) {
        room = Math.max(file.length, STEP_BYTES);
        await requireRoom(db, room);
      }
      room -= file.length;
      await store.put(owner, sha256, contentOf(_id), { usedAt: used_at }).catch((error: unknown) => {
        // Chunks are missing if the file expired while a backup read it, or if the other server has moved it.
        if (!(error instanceof MusterError && error.code === "invalid_request")) throw error;
      });
    }
    await files.deleteOne({ _id });
    await chunks.deleteMany({ files_id: _id });
  }
  await chunks.drop();
  await files.drop();
}
