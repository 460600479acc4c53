import { pipeline } from "node:stream/promises";
import { RESPONSE_ALREADY_SENT } from "@hono/node-server/utils/response";
import { type Context, Hono } from "hono";
import { sha256 as digestSchema } from "../../schemas/entities/task.ts";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { taskFilePath, uploadPath } from "../../schemas/protocol/http.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import { withHeapRoom } from "../../system/heap-room.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";
import type { FileRecord, FileStore } from "../storage/file-store.ts";
import type { HttpEnvironment } from "./app.ts";
import { bodyOf, FileAccess } from "./file-access.ts";
import { pieceRoutes } from "./pieces.ts";

type HttpContext = Context<HttpEnvironment>;

const PROGRESS_MS = 5000;
const BULK_PATHS = ["/v1", "/v1/tasks/:task_id"].flatMap((start) => [`${start}/files/*`, `${start}/pieces/*`]);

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

/** Inputs and outputs: whole, by plain PUT and GET, and in pieces. */
export function fileRoutes(tasks: OpenTasks, files: FileStore): Hono<HttpEnvironment> {
  const access = new FileAccess(tasks, files);

  async function receive(context: HttpContext): Promise<Response> {
    const { incoming, outgoing } = context.env;
    const owner = await access.uploader(context);
    const sha256 = digestSchema.safeParse(context.req.param("sha256")).data;
    if (!sha256) throw new MusterError("invalid_request", "A file's name is its SHA-256, in lower-case hex.");
    const size = Number(incoming.headers["content-length"] ?? 0);
    if (size > limits.fileBytes)
      throw new MusterError("invalid_request", `A file can be at most ${limits.fileBytes} bytes.`);
    if (!(await files.keep(owner, sha256))) {
      let stopReporting: (() => void) | undefined;
      async function* body(): AsyncIterable<Buffer> {
        if (incoming.headers.expect) {
          outgoing.writeContinue();
          stopReporting = reportProgress(context);
        }
        yield* bodyOf(context);
      }
      await files.put(owner, sha256, body(), { expectedBytes: size }).finally(() => stopReporting?.());
    }
    return context.json({ sha256 });
  }

  async function send(context: HttpContext): Promise<Response> {
    const [file] = (await access.readable(context, [{ sha256: context.req.param("sha256") as string }])) as [
      FileRecord,
    ];
    const headers = {
      "content-type": "application/octet-stream",
      "content-length": `${file.size}`,
      "content-disposition": "attachment",
      "x-content-type-options": "nosniff",
    };
    if (context.env.incoming.method === "HEAD") return context.body(null, 200, headers);
    // A failure from here on can only cut the response short, which its length reveals.
    await pipeline(files.content(file), context.env.outgoing.writeHead(200, headers)).catch(ignoring(isLibraryError));
    return RESPONSE_ALREADY_SENT;
  }

  return new Hono<HttpEnvironment>()
    .on("ALL", BULK_PATHS, (_, next) => withHeapRoom(next))
    .put(uploadPath(":sha256"), receive)
    .put(taskFilePath(":task_id", ":sha256"), receive)
    .get(taskFilePath(":task_id", ":sha256"), send)
    .route("/", pieceRoutes(access, files));
}
