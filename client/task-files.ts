import { lstat, mkdir, stat } from "node:fs/promises";
import { basename, join } from "node:path";
import { messageOf, Problem } from "../schemas/errors.ts";
import { taskFilePath, uploadPath } from "../schemas/http.ts";
import { limits } from "../schemas/limits.ts";
import { type InputFile, inputFile, type OutputFile, relativePath, type Task } from "../schemas/task.ts";
import type { Controller } from "./controller.ts";
import { digestFile, downloadFile, type FileDigest, uploadFile } from "./files.ts";
import { PATIENCE_MS, type RetryOptions, retrying } from "./retry.ts";

export interface FileOptions extends RetryOptions {
  onProgress?: ((progress: { name: string; bytes: number; size: number }) => void) | undefined;
}

async function digestInput(path: string): Promise<FileDigest> {
  try {
    const facts = await stat(path);
    // A pipe could not be read a second time, for the upload.
    if (!facts.isFile()) throw new Error("it is not a regular file; send a folder as an archive");
    if (facts.size > limits.fileBytes) throw new Error(`it is over the limit of ${limits.fileBytes} bytes`);
    return await digestFile(path);
  } catch (cause) {
    throw new Problem(`Cannot send ${path} (${messageOf(cause)}). Check the path.`, { cause });
  }
}

export async function uploadInput(controller: Controller, path: string, options: FileOptions = {}): Promise<InputFile> {
  const { sha256, size } = await digestInput(path);
  const name = basename(path);
  const onProgress = (bytes: number): void => options.onProgress?.({ name, bytes, size });
  const upload = async (): Promise<void> => {
    if ((await controller.request("files/keep", { sha256 })).stored) return;
    await uploadFile(await controller.fileServer(), uploadPath(sha256), path, { onProgress, signal: options.signal });
  };
  await retrying(upload, { retryMs: PATIENCE_MS, ...options });
  return { sha256, size, filename: inputFile.shape.filename.safeParse(name).data };
}

/** Makes the folders of a path that a host chose, and returns where the file goes. It is always inside `folder`. */
async function placeInside(folder: string, path: string): Promise<string> {
  if (!relativePath.safeParse(path).success) throw new Error("the name could lead out of the folder");
  await mkdir(folder, { recursive: true });
  let parent = folder;
  for (const part of path.split("/").slice(0, -1)) {
    parent = join(parent, part);
    await mkdir(parent, { recursive: true });
    if ((await lstat(parent)).isSymbolicLink())
      throw new Error(`${parent} is a link, which could lead out of the folder`);
  }
  return join(folder, path);
}

export function outputsOf({ attempts }: Task): OutputFile[] {
  const last = attempts.at(-1);
  return last?.files ?? last?.late?.files ?? [];
}

export async function downloadOutputs(
  controller: Controller,
  task: Task,
  folder: string,
  options: FileOptions = {},
): Promise<string[]> {
  const saved: string[] = [];
  for (const file of outputsOf(task)) {
    const { path: name, sha256, size } = file;
    const target = await placeInside(folder, name).catch((cause: unknown) => {
      const advice = `Choose another folder, with \`muster tasks download ${task.task_id} --out FOLDER\`.`;
      throw new Problem(`Cannot save ${name} in ${folder} (${messageOf(cause)}). ${advice}`, { cause });
    });
    const transfer = {
      onProgress: (bytes: number) => options.onProgress?.({ name, bytes, size }),
      signal: options.signal,
    };
    const download = async (): Promise<void> =>
      downloadFile(await controller.fileServer(), taskFilePath(task.task_id, sha256), target, file, transfer);
    await retrying(download, { retryMs: PATIENCE_MS, ...options });
    saved.push(target);
  }
  return saved;
}
