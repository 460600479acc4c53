import type { Context } from "hono";
import { MusterError } from "../../schemas/errors.ts";
import { isLibraryError, reportUnless } from "../../system/bugs.ts";
import { requireRole } from "../access/role-checks.ts";
import { mayReadLogs, owns } from "../model/operator.ts";
import { acceptsUploads, termsOf, type WorkRecord } from "../model/work.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";
import { outputOwner } from "../storage/file-owners.ts";
import { type FileRecord, type FileStore, noLongerKept } from "../storage/file-store.ts";
import type { HttpCaller, HttpEnvironment } from "./app.ts";

type HttpContext = Context<HttpEnvironment>;

function noSuchFile(): MusterError {
  return new MusterError("not_found", "There is no such file in a task that is yours.");
}

/** Whose copy of the file the caller may read through this task, if any. */
function readableCopy(task: WorkRecord, sha256: string, caller: HttpCaller): string | undefined {
  const isInput = Object.values(termsOf(task).files).some((file) => file.sha256 === sha256);
  if (caller.kind === "host") return isInput && task.lease?.host_id === caller.hostId ? task.submitter : undefined;
  if (!mayReadLogs(caller.operator, task)) return undefined;
  if (isInput && owns(caller.operator, task)) return task.submitter;
  const produced = task.attempts.find(({ files, late }) =>
    (files ?? late?.files)?.some((file) => file.sha256 === sha256),
  );
  return produced && outputOwner(task.submitter, produced.host_id);
}

/** The request stays open if its reader fails, so that the reason can still be sent. */
export async function* bodyOf({ env }: HttpContext): AsyncIterable<Buffer> {
  try {
    yield* env.incoming.iterator({ destroyOnReturn: false });
  } catch (error) {
    reportUnless(error, isLibraryError);
    throw new MusterError("invalid_request", "The upload broke off.");
  }
}

/** Who may write and read which files. Access goes by the task in the path, never by hash. */
export class FileAccess {
  readonly #tasks: OpenTasks;
  readonly #files: FileStore;

  constructor(tasks: OpenTasks, files: FileStore) {
    this.#tasks = tasks;
    this.#files = files;
  }

  /** The owner of what the caller uploads: a key with no task, or a host under a task that it runs. */
  async uploader(context: HttpContext): Promise<string> {
    const caller = context.get("caller");
    if (context.req.param("task_id") === undefined) {
      if (caller.kind === "host") throw new MusterError("forbidden", "A host uploads files under a task that it runs.");
      requireRole(caller.operator, "runner", "Uploading a file");
      return caller.operator.keyId;
    }
    if (caller.kind !== "host") throw new MusterError("forbidden", "Only the host that runs a task adds files to it.");
    const { attempts, submitter } = await this.#taskOf(context);
    if (!attempts.some((attempt) => attempt.host_id === caller.hostId && acceptsUploads(attempt))) throw noSuchFile();
    return outputOwner(submitter, caller.hostId);
  }

  /** The record of each file. It throws unless the caller may read them all. */
  async readable(context: HttpContext, files: { sha256: string }[]): Promise<FileRecord[]> {
    const task = await this.#taskOf(context);
    const owners = files.map(({ sha256 }) => readableCopy(task, sha256, context.get("caller")));
    if (!owners.every((owner) => owner !== undefined)) throw noSuchFile();
    const stored = new Map<string, Map<string, FileRecord>>();
    for (const owner of new Set(owners)) stored.set(owner, await this.#files.find(owner, files));
    return files.map(({ sha256 }, index) => {
      const file = stored.get(owners[index] as string)?.get(sha256);
      if (file) return file;
      if (!task.upload_expires_at) throw noLongerKept();
      throw new MusterError("unavailable", "The task's host is still sending this file. Try again shortly.", 1000);
    });
  }

  async #taskOf(context: HttpContext): Promise<WorkRecord> {
    const task = await this.#tasks.store.find(context.req.param("task_id") as string);
    if (!task) throw noSuchFile();
    return task;
  }
}
