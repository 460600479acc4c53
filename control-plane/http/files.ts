import { pipeline } from "node:stream/promises";
import { RESPONSE_ALREADY_SENT } from "@hono/node-server/utils/response";
import { type Context, Hono } from "hono";
import { sha256 as digestSchema } from "../../schemas/entities/task.ts";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { taskFilePath, uploadPath } from "../../schemas/protocol/http.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import { requireRole } from "../access/role-checks.ts";
import { owns } from "../model/operator.ts";
import { acceptsUploads, termsOf, type WorkRecord } from "../model/work.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";
import type { FileStore } from "../storage/file-store.ts";
import type { HttpCaller, HttpEnvironment } from "./app.ts";

type HttpContext = Context<HttpEnvironment>;

const PROGRESS_MS = 5000;

/**
 * Sends `102 Processing` while a body keeps arriving. On a slow link the sender's last byte can wait in buffers for
 * minutes, and without this it could not tell that from a stall. Returns the way to stop.
 */
function reportProgress({ env: { incoming, outgoing } }: HttpContext): () => void {
  let received = incoming.socket.bytesRead;
  const timer = setInterval(() => {
    if (incoming.socket.bytesRead > received) outgoing.writeProcessing();
    received = incoming.socket.bytesRead;
  }, PROGRESS_MS);
  return () => clearInterval(timer);
}

function noSuchFile(): MusterError {
  return new MusterError("not_found", "There is no such file in a task that is yours.");
}

/** Whose copy of the file the caller may read through this task, if any. */
function readableCopy(task: WorkRecord, sha256: string, caller: HttpCaller): string | undefined {
  const isInput = Object.values(termsOf(task).files).some((file) => file.sha256 === sha256);
  if (caller.kind === "host") return isInput && task.lease?.host_id === caller.hostId ? task.submitter : undefined;
  if (!owns(caller.operator, task)) return undefined;
  if (isInput) return task.submitter;
  const produced = task.attempts.find(({ files, late }) =>
    (files ?? late?.files)?.some((file) => file.sha256 === sha256),
  );
  return produced?.host_id;
}

/** Streams inputs and outputs. Access goes by task, never by hash. */
export function fileRoutes(tasks: OpenTasks, files: FileStore): Hono<HttpEnvironment> {
  async function taskOf(context: HttpContext): Promise<WorkRecord> {
    const id = context.req.param("task_id") as string;
    const task = await tasks.store.find(id);
    if (!task) throw noSuchFile();
    return task;
  }

  async function receive(context: HttpContext, owner: string): Promise<Response> {
    const { incoming, outgoing } = context.env;
    const sha256 = digestSchema.safeParse(context.req.param("sha256")).data;
    if (!sha256) throw new MusterError("invalid_request", "A file's name is its SHA-256, in lower-case hex.");
    if (Number(incoming.headers["content-length"]) > limits.fileBytes) {
      throw new MusterError("invalid_request", `A file can be at most ${limits.fileBytes} bytes.`);
    }
    if (!(await files.keep(owner, sha256))) {
      if (incoming.headers.expect) outgoing.writeContinue();
      const stopReporting = incoming.headers.expect ? reportProgress(context) : undefined;
      // The request stays open on a failure, so that the reason can still be sent.
      await files
        .put(owner, sha256, incoming.iterator({ destroyOnReturn: false }))
        .catch((error: unknown) => {
          throw incoming.readableAborted ? new MusterError("invalid_request", "The upload broke off.") : error;
        })
        .finally(stopReporting);
    }
    return context.json({ sha256 });
  }

  return new Hono<HttpEnvironment>()
    .put(uploadPath(":sha256"), (context) => {
      const caller = context.get("caller");
      if (caller.kind === "host") throw new MusterError("forbidden", "A host uploads files under a task that it runs.");
      requireRole(caller.operator, "runner", "Uploading a file");
      return receive(context, caller.operator.keyId);
    })
    .put(taskFilePath(":task_id", ":sha256"), async (context) => {
      const caller = context.get("caller");
      if (caller.kind !== "host")
        throw new MusterError("forbidden", "Only the host that runs a task adds files to it.");
      const { attempts } = await taskOf(context);
      if (!attempts.some((attempt) => attempt.host_id === caller.hostId && acceptsUploads(attempt))) throw noSuchFile();
      return receive(context, caller.hostId);
    })
    .get(taskFilePath(":task_id", ":sha256"), async (context) => {
      const sha256 = context.req.param("sha256") as string;
      const task = await taskOf(context);
      const owner = readableCopy(task, sha256, context.get("caller"));
      if (!owner) throw noSuchFile();
      if (task.upload_expires_at && !(await files.keep(owner, sha256)))
        throw new MusterError("unavailable", "The task's host is still sending this file. Try again shortly.", 1000);
      const { size, content } = await files.open(owner, sha256);
      const headers = {
        "content-type": "application/octet-stream",
        "content-length": `${size}`,
        "content-disposition": "attachment",
        "x-content-type-options": "nosniff",
      };
      if (context.env.incoming.method === "HEAD") return context.body(null, 200, headers);
      // A failure from here on can only cut the response short, which its length reveals.
      await pipeline(content, context.env.outgoing.writeHead(200, headers)).catch(ignoring(isLibraryError));
      return RESPONSE_ALREADY_SENT;
    });
}
