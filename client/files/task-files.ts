import { lstat, mkdir, mkdtemp, rmdir, stat } from "node:fs/promises";
import { basename, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { consoleFileName } from "../../schemas/entities/stored-console.ts";
import {
  type InputFile,
  inputFile,
  relativePath,
  type Task,
  type UploadProgress,
} from "../../schemas/entities/task.ts";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import { roleName } from "../../schemas/fields.ts";
import { limits } from "../../schemas/limits.ts";
import type { FileDigest } from "../../schemas/protocol/pieces.ts";
import { portableName, transferName } from "../../system/file-names.ts";
import type { ControllerApi } from "../transport/controller-api.ts";
import type { HttpEndpoint } from "../transport/http-endpoint.ts";
import { RETRY_FOR_MS, type RetryOptions, retrying } from "../transport/retry.ts";
import { type LogApi, saveConsoles } from "./consoles.ts";
import { digestFile } from "./digest.ts";
import { outputsOf } from "./outputs.ts";
import type { DownloadFile } from "./partial-file.ts";
import type { Retry } from "./transfer.ts";

const UPLOAD_POLL_MS = 500;

export interface FileApi extends ControllerApi {
  httpEndpoint(): Promise<HttpEndpoint>;
}

export interface FileOptions extends RetryOptions {
  /** Called about once a second while an attempt has ended and its host is still sending its log and files. */
  onUploading?: ((progress: UploadProgress, state: Task["state"]) => unknown) | undefined;
  onProgress?: ((progress: { name: string; bytes: number; size: number }) => void) | undefined;
}

async function digestInput(path: string): Promise<FileDigest> {
  try {
    const stats = await stat(path);
    // A pipe could not be read a second time, for the upload.
    if (!stats.isFile()) throw new Error("it is not a regular file; send a folder as an archive");
    if (stats.size > limits.fileBytes) throw new Error(`it is over the limit of ${limits.fileBytes} bytes`);
    return await digestFile(path);
  } catch (cause) {
    throw new Problem(`Cannot send ${path} (${messageOf(cause)}). Check the path.`, { cause });
  }
}

function retryWith(controller: FileApi, options: FileOptions): Retry {
  return (attempt) =>
    retrying(async () => attempt(await controller.httpEndpoint()), { retryMs: RETRY_FOR_MS, ...options });
}

export async function uploadInput(controller: FileApi, path: string, options: FileOptions = {}): Promise<InputFile> {
  const { sha256, size } = await digestInput(path);
  const name = basename(path);
  const onProgress = (bytes: number): void => options.onProgress?.({ name, bytes, size });
  const retry = { retryMs: RETRY_FOR_MS, ...options };
  if (!(await controller.request("files/keep", { sha256 }, retry)).stored) {
    const { Upload } = await import("./upload.ts");
    await new Upload([{ sha256, size, path, onProgress }], { signal: options.signal }).run(
      retryWith(controller, options),
    );
  }
  return { sha256, size, filename: inputFile.shape.filename.safeParse(transferName(Buffer.from(name))).data };
}

/** Windows refuses some names, and so does a FAT disk or a Windows share under Linux. */
async function acceptsAnyName(folder: string): Promise<boolean> {
  if (process.platform === "win32") return false;
  try {
    await rmdir(await mkdtemp(join(folder, ".muster-:?-")));
    return true;
  } catch (error) {
    if (/^E(INVAL|NOENT)$/.test((error as NodeJS.ErrnoException).code ?? "")) return false;
    throw error;
  }
}

/** Makes the folders of a path that a host chose, and returns where the file goes. It is always inside `folder`. */
async function safePathIn(folder: string, path: string): Promise<string> {
  if (!relativePath.safeParse(path).success) throw new Error("the name could lead out of the folder");
  await mkdir(folder, { recursive: true });
  const portable = path.split("/").map(portableName);
  const parts = portable.join("/") === path || (await acceptsAnyName(folder)) ? path.split("/") : portable;
  let parent = folder;
  for (const part of parts.slice(0, -1)) {
    parent = join(parent, part);
    await mkdir(parent, { recursive: true });
    if ((await lstat(parent)).isSymbolicLink())
      throw new Error(`${parent} is a link, which could lead out of the folder`);
  }
  return join(folder, ...parts);
}

/** Waits until the host has finished uploading, and returns the task as it is then. */
async function afterUploads(controller: FileApi, task: Task, options: FileOptions): Promise<Task> {
  const { signal, onRetry, onUploading } = options;
  let current = task;
  for (let last = current.attempts.at(-1); last?.uploading; last = current.attempts.at(-1)) {
    onUploading?.(last.uploading, current.state);
    await sleep(UPLOAD_POLL_MS, undefined, { signal });
    current = await controller.request("tasks/get", { task_id: task.task_id }, { retryMs: Infinity, signal, onRetry });
  }
  return current;
}

async function saveAttempt(
  controller: FileApi & LogApi,
  given: Task,
  folder: string,
  options: FileOptions,
): Promise<{ paths: string[]; missing: string | undefined }> {
  const { task_id, action } = given;
  const pathOf = (name: string): Promise<string> =>
    safePathIn(folder, name).catch((cause: unknown) => {
      const advice = `Choose another folder, with \`muster tasks download ${task_id} --out FOLDER\`.`;
      throw new Problem(`Cannot save ${name} in ${folder} (${messageOf(cause)}). ${advice}`, { cause });
    });
  const task = await afterUploads(controller, given, options);
  const files: DownloadFile[] = [];
  for (const { path: name, sha256, size } of outputsOf(task))
    files.push({
      sha256,
      size,
      path: await pathOf(name),
      onProgress: (bytes) => options.onProgress?.({ name, bytes, size }),
    });
  if (files.length > 0) {
    const { Download } = await import("./download.ts");
    await new Download(files, { taskId: task_id, signal: options.signal }).run(retryWith(controller, options));
  }
  function consolePath(port: string): Promise<string> {
    const name = consoleFileName(port);
    // A hook may have made an output of that name.
    return pathOf(outputsOf(task).some(({ path }) => path.split("/")[0] === name) ? `muster-${name}` : name);
  }
  const reading = { retryMs: RETRY_FOR_MS, ...options };
  const consoles = action === RESERVE ? await saveConsoles(controller, task_id, consolePath, reading) : [];
  return { paths: [...files.map(({ path }) => path), ...consoles], missing: task.attempts.at(-1)?.upload_error };
}

/** A reservation as it is now. One that has just been released is waited for, since its console is not yet complete. */
async function afterCleanup(controller: FileApi, task_id: string, options: FileOptions): Promise<Task> {
  const retry = { retryMs: RETRY_FOR_MS, ...options };
  for (;;) {
    const task = await controller.request("tasks/get", { task_id }, retry);
    if (!task.stopping || task.ended_at) return task;
    await sleep(UPLOAD_POLL_MS, undefined, { signal: options.signal });
  }
}

/** The tasks that hold a task's files, each with its folder: for a group, its members. */
async function sourcesOf(controller: FileApi, given: Task, options: FileOptions): Promise<[Task, string][]> {
  const task = given.action === RESERVE ? await afterCleanup(controller, given.task_id, options) : given;
  const sources: [Task, string][] = task.roles ? [] : [[task, ""]];
  for (const { name, task_id } of task.roles ?? []) {
    try {
      if (task_id) sources.push([await afterCleanup(controller, task_id, options), roleName.parse(name)]);
    } catch (error) {
      // A member may be in a pool that this key does not see.
      if (!(error instanceof MusterError && error.code === "not_found")) throw error;
    }
  }
  return sources;
}

/** Saves the files and consoles that were stored, and then rejects if some were not. */
export async function downloadOutputs(
  controller: FileApi & LogApi,
  task: Task,
  folder: string,
  options: FileOptions = {},
): Promise<string[]> {
  const saved = [];
  for (const [source, role] of await sourcesOf(controller, task, options))
    saved.push(await saveAttempt(controller, source, role ? join(folder, role) : folder, options));
  const missing = saved.find((each) => each.missing)?.missing;
  if (missing) throw new Problem(`Files of ${task.task_id} may be missing. ${missing}`);
  return saved.flatMap(({ paths }) => paths);
}
