import { createHash, randomUUID } from "node:crypto";
import { once } from "node:events";
import { createReadStream, createWriteStream, type PathLike } from "node:fs";
import { rename, rm } from "node:fs/promises";
import { type ClientRequest, type IncomingMessage, request } from "node:http";
import { dirname, join } from "node:path";
import { json } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import { fromWire, type WireError } from "../../schemas/protocol/envelope.ts";
import { formatBearer } from "../../schemas/protocol/http.ts";
import { ignoring, isLibraryError, isSystemError } from "../../system/bugs.ts";
import type { HttpEndpoint } from "../transport/http-endpoint.ts";

const CONNECT_TIMEOUT_MS = 30_000;
const STALL_TIMEOUT_MS = 60_000;
const READ_BYTES = 1024 * 1024;

export interface FileDigest {
  sha256: string;
  size: number;
}

export interface TransferOptions {
  /** Gets the number of bytes passed so far. */
  onProgress?: (bytes: number) => void;
  /** An upload waits for this before each chunk. */
  beforeChunk?: () => Promise<void>;
  signal?: AbortSignal;
}

/** Node's own SHA-256 is used for files: it is over ten times as fast as one in JavaScript. */
export async function digestFile(path: PathLike): Promise<FileDigest> {
  const hash = createHash("sha256");
  let size = 0;
  for await (const chunk of createReadStream(path, { highWaterMark: READ_BYTES })) {
    hash.update(chunk);
    size += chunk.length;
  }
  return { sha256: hash.digest("hex"), size };
}

async function openRequest(
  server: HttpEndpoint,
  method: string,
  path: string,
  cancelled?: AbortSignal,
): Promise<ClientRequest> {
  const signal = AbortSignal.any([cancelled ?? [], server.abandoned ?? []].flat());
  const timeout = AbortSignal.timeout(CONNECT_TIMEOUT_MS);
  const socket = await server.connect(AbortSignal.any([signal, timeout]));
  const headers = { authorization: formatBearer(server.credential), host: server.authority };
  const outgoing = request({ createConnection: () => socket, method, path, headers, signal });
  return outgoing.setTimeout(STALL_TIMEOUT_MS, () => outgoing.destroy(new Error("the transfer stalled")));
}

async function successfulResponse(outgoing: ClientRequest): Promise<IncomingMessage> {
  const [response] = (await once(outgoing, "response")) as [IncomingMessage];
  if (response.statusCode === 200) return response;
  const { error } = (await json(response)) as { error: WireError };
  throw fromWire(error);
}

/** A local disk error is for the user to fix. Any other becomes `unavailable`, so that the transfer is retried. */
function explain(error: unknown, file: PathLike, signal?: AbortSignal): unknown {
  if (error instanceof Problem || signal?.aborted) return error;
  const { code = "", syscall, path } = error as NodeJS.ErrnoException;
  if (path !== undefined || (syscall && /^E(NOSPC|DQUOT|FBIG|IO|ISDIR|ROFS)$/.test(code))) {
    return new Problem(`Cannot transfer ${file} (${messageOf(error)}). Check the path, its permissions and the disk.`);
  }
  if (!isLibraryError(error)) return error;
  return new MusterError("unavailable", `The transfer of ${file} broke off (${messageOf(error)}). Try again.`);
}

function metered(
  onChunk: (chunk: Buffer, total: number) => unknown,
): (chunks: AsyncIterable<Buffer>) => AsyncIterable<Buffer> {
  return async function* meter(chunks) {
    let total = 0;
    for await (const chunk of chunks) {
      total += chunk.length;
      await onChunk(chunk, total);
      yield chunk;
    }
  };
}

/** Streams a file to `urlPath`, which names its digest. The server verifies it, and answers once it is stored. */
export async function uploadFile(
  server: HttpEndpoint,
  urlPath: string,
  file: PathLike,
  { onProgress, beforeChunk, signal }: TransferOptions = {},
): Promise<void> {
  let outgoing: ClientRequest | undefined;
  try {
    outgoing = await openRequest(server, "PUT", urlPath, signal);
    const body = outgoing.setHeader("expect", "100-continue");
    const answered = successfulResponse(body);
    body.flushHeaders();
    // The server answers at once if it refuses the file or has it already.
    if (await Promise.race([once(body, "continue"), answered.then(() => false)])) {
      const source = createReadStream(file, { highWaterMark: READ_BYTES });
      await Promise.all([
        answered,
        pipeline(
          source,
          metered((_, total) => {
            onProgress?.(total);
            return beforeChunk?.();
          }),
          body,
        ),
      ]);
    }
  } catch (error) {
    throw explain(error, file, signal);
  } finally {
    outgoing?.on("error", ignoring(isLibraryError)).destroy();
  }
}

/** Streams `urlPath` into `file`, which appears only once it is whole and has the expected digest. */
export async function downloadFile(
  server: HttpEndpoint,
  urlPath: string,
  file: string,
  expected: FileDigest,
  { onProgress, signal }: TransferOptions = {},
): Promise<void> {
  const partial = join(dirname(file), `.muster-${randomUUID()}`);
  const hash = createHash("sha256");
  let outgoing: ClientRequest | undefined;
  try {
    outgoing = (await openRequest(server, "GET", urlPath, signal)).end();
    const meter = metered((chunk, total) => {
      hash.update(chunk);
      onProgress?.(total);
    });
    const response = await successfulResponse(outgoing);
    outgoing.on("error", (error) => response.destroy(error));
    await pipeline(response, meter, createWriteStream(partial, { flags: "wx", highWaterMark: READ_BYTES }));
    if (hash.digest("hex") !== expected.sha256) {
      throw new Problem(`What arrived for ${file} does not match its SHA-256, and was discarded. Upload it again.`);
    }
    await rename(partial, file);
  } catch (error) {
    await rm(partial, { force: true }).catch(ignoring(isSystemError));
    throw explain(error, file, signal);
  } finally {
    outgoing?.on("error", ignoring(isLibraryError)).destroy();
  }
}
