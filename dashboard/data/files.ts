import type { InputFile, OutputFile } from "../../schemas/entities/task.ts";
import { MusterError, Problem } from "../../schemas/errors.ts";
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

async function fetchFile(taskId: string, sha256: string, name: string, signal?: AbortSignal): Promise<Blob> {
  const response = await fetchAuthorized(taskFilePath(taskId, sha256), { signal });
  const broken = new Problem(`${name} did not arrive whole. Try again, or use the terminal if it is very large.`);
  return response.blob().catch(() => Promise.reject(signal?.reason ?? broken));
}

/** Makes an earlier task's input this key's. Another key's file has to pass through the browser. */
export async function reuse(
  taskId: string,
  file: InputFile,
  report: (step: string) => void,
  signal: AbortSignal,
): Promise<InputFile> {
  const { sha256, filename = "one of its files" } = file;
  if ((await call("files/keep", { sha256 }, signal)).stored) return file;
  report(`Copying ${filename}`);
  const body = await fetchFile(taskId, sha256, filename, signal).catch((error: unknown) => {
    const gone = error instanceof MusterError && error.code === "not_found";
    throw gone ? new Problem(`The server no longer keeps ${filename}. Choose it again.`) : error;
  });
  await fetchAuthorized(uploadPath(sha256), { method: "PUT", body, signal });
  return file;
}

export async function download(taskId: string, sha256: string, name: string): Promise<void> {
  save([await fetchFile(taskId, sha256, name)], name);
}

/** Saves files as one ZIP archive, with their folders. */
export async function downloadAll(taskId: string, files: OutputFile[]): Promise<void> {
  const { downloadZip } = await import("client-zip");
  const entries = [];
  for (const { path, sha256 } of files) entries.push({ name: path, input: await fetchFile(taskId, sha256, path) });
  save([await downloadZip(entries).blob()], `${taskId}.zip`);
}
