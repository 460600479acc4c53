import type { Db, GridFSFile, ObjectId } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import { FileStore } from "./file-store.ts";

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

  for (let file = await files.findOne(); file; file = await files.findOne()) {
    const { _id, filename: sha256 } = file;
    const { owner, used_at } = file.metadata as { owner: string; used_at: Date };
    const moved = await store.records.updateMany({ owner, sha256, state: "stored" }, { $max: { used_at } });
    if (moved.matchedCount === 0) {
      await store.put(owner, sha256, contentOf(_id), used_at).catch((error: unknown) => {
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
