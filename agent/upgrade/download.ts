import { once } from "node:events";
import { type IncomingMessage, request } from "node:http";
import { z } from "zod";
import { connectVerified, fetchPinnedCa } from "../../client/transport/pinning.ts";
import { type Release, release } from "../../schemas/entities/upgrade.ts";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import { authorityOf, isIngress } from "../../schemas/protocol/http.ts";
import { archivePath, RELEASE_PATH } from "../../schemas/protocol/install-line.ts";
import { SUCCESSIONS_PATH, type Succession, succession } from "../../schemas/protocol/succession.ts";
import { ignoring, isLibraryError, isSyntaxError } from "../../system/bugs.ts";
import { readArchive } from "../../system/releases/archive.ts";
import { tryIgnoring } from "../../system/try.ts";

/** Enough at 32 kbit/s. */
export const DOWNLOAD_MS = 30 * 60_000;
const CONNECT_MS = 15_000;
const STALL_MS = 60_000;
const MAX_SUCCESSIONS = 1000;

/** Where releases come from, and how those servers are recognised. */
export interface ReleaseSource {
  urls: string[];
  fingerprint: string;
  ca?: string | undefined;
}

async function getFrom(url: string, source: ReleaseSource, path: string, signal: AbortSignal): Promise<Buffer> {
  const connecting = AbortSignal.any([signal, AbortSignal.timeout(CONNECT_MS)]);
  const ca = isIngress(url) ? undefined : (source.ca ?? (await fetchPinnedCa(url, source.fingerprint, connecting)));
  const socket = await connectVerified({ url, ca }, "http", connecting);
  try {
    socket.setTimeout(STALL_MS, () => socket.destroy(new Error("it stalled")));
    const sent = request({ path, headers: { host: authorityOf(url) }, createConnection: () => socket, signal });
    sent.on("error", ignoring(isLibraryError)).end();
    const [response] = (await once(sent, "response")) as [IncomingMessage];
    if (response.statusCode === 200) return await readArchive(response);
    throw new Error(response.statusCode === 404 ? "it runs another version" : `it answered ${response.statusCode}`);
  } catch (cause) {
    throw new Problem(`The download from ${url} failed (${messageOf(cause)}).`, { cause });
  } finally {
    socket.destroy();
  }
}

/** Asks each server in turn, over a connection on which it has proved itself. */
async function get(source: ReleaseSource, path: string, stop: AbortSignal): Promise<Buffer> {
  const signal = AbortSignal.any([stop, AbortSignal.timeout(DOWNLOAD_MS)]);
  const failures: string[] = [];
  for (const url of new Set(source.urls)) {
    try {
      return await getFrom(url, source, path, signal);
    } catch (error) {
      stop.throwIfAborted();
      if (!(error instanceof Problem)) throw error;
      failures.push(error.message);
    }
  }
  throw new MusterError("unavailable", failures.join(" "));
}

async function getJson<T>(source: ReleaseSource, path: string, schema: z.ZodType<T>, signal: AbortSignal): Promise<T> {
  const text = String(await get(source, path, signal));
  const found = schema.safeParse(tryIgnoring(isSyntaxError, () => JSON.parse(text))).data;
  if (!found)
    throw new Problem(`The reply for ${path} is not a Muster server's. Check that any ingress passes every path.`);
  return found;
}

export function fetchRelease(source: ReleaseSource, signal: AbortSignal): Promise<Release> {
  return getJson(source, RELEASE_PATH, release, signal);
}

export function fetchSuccessions(source: ReleaseSource, signal: AbortSignal): Promise<Succession[]> {
  return getJson(source, SUCCESSIONS_PATH, z.array(succession).max(MAX_SUCCESSIONS), signal);
}

/** A server hands out only its own build, so getting it also shows that the server vouches for this digest. */
export function fetchArchive(source: ReleaseSource, sha256: string, signal: AbortSignal): Promise<Buffer> {
  return get(source, archivePath(sha256), signal);
}
