import type { InputFile } from "../../schemas/entities/task.ts";
import { Problem } from "../../schemas/errors.ts";
import { taskFilePath, uploadPath } from "../../schemas/protocol/http.ts";
import { call, fetchAuthorized } from "./api.ts";

const SLICE_BYTES = 4 * 1024 * 1024;
const KEEP_LINK_MS = 60_000;

/** A slice at a time, since the browser's own digest needs a whole file in memory. */
async function digest(file: File, report: (step: string) => void, signal: AbortSignal): Promise<string> {
  const [{ sha256 }, { bytesToHex }] = await Promise.all([
    import("@noble/hashes/sha2.js"),
    import("@noble/hashes/utils.js"),
  ]);
  const hash = sha256.create();
  for (let offset = 0; offset < file.size; offset += SLICE_BYTES) {
    signal.throwIfAborted();
    report(`Reading ${file.name}: ${Math.floor((100 * offset) / file.size)}%`);
    const slice = await file
      .slice(offset, offset + SLICE_BYTES)
      .arrayBuffer()
      .catch(() => Promise.reject(new Problem(`${file.name} has changed or moved. Choose it again.`)));
    hash.update(new Uint8Array(slice));
  }
  return bytesToHex(hash.digest());
}

/** Sends a file, unless the server has it from this key already. */
export async function upload(file: File, report: (step: string) => void, signal: AbortSignal): Promise<InputFile> {
  const sha256 = await digest(file, report, signal);
  if (!(await call("files/keep", { sha256 }, signal)).stored) {
    report(`Uploading ${file.name}`);
    await fetchAuthorized(uploadPath(sha256), { method: "PUT", body: file, signal });
  }
  return { sha256, size: file.size, filename: file.name };
}

/** The type keeps a browser from ever showing a host's bytes as a page of this origin. */
export function save(parts: BlobPart[], name: string): void {
  const href = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_LINK_MS);
}

export async function download(taskId: string, sha256: string, name: string): Promise<void> {
  const response = await fetchAuthorized(taskFilePath(taskId, sha256));
  const broken = new Problem(`${name} did not arrive whole. Try again, or use the terminal if it is very large.`);
  save([await response.blob().catch(() => Promise.reject(broken))], name);
}
