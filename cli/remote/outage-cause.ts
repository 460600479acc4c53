import { once } from "node:events";
import { get, type IncomingMessage } from "node:http";
import { addAbortSignal } from "node:stream";
import { connectVerified } from "../../client/transport/pinning.ts";
import type { Profile } from "../../schemas/entities/profile.ts";
import { ConnectionRefused } from "../../schemas/errors.ts";
import { authorityOf } from "../../schemas/protocol/http.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";

const TIMEOUT_MS = 4000;
const LONGEST_CAUSE = 512;

/** The second line of `/readyz`, which a server adds when it knows why its database is down. */
async function askForCause(url: string, ca: Profile["ca"], signal: AbortSignal): Promise<string | undefined> {
  const socket = addAbortSignal(signal, await connectVerified({ url, ca }, "http", signal));
  try {
    const request = get({ path: "/readyz", headers: { host: authorityOf(url) }, createConnection: () => socket });
    const [response] = (await once(request, "response")) as [IncomingMessage];
    let text = "";
    for await (const chunk of response.setEncoding("utf8")) {
      text += chunk;
      if (text.length > LONGEST_CAUSE) return undefined;
    }
    return /^MongoDB is out of reach\n(.+)/.exec(text)?.[1];
  } finally {
    socket.destroy();
  }
}

/** MQTT refuses a login with only a code. This rethrows the refusal with the server's own explanation, if it has one. */
export async function rethrowWithCause(error: unknown, { urls, ca }: Profile, stopping: AbortSignal): Promise<never> {
  if (!(error instanceof ConnectionRefused && error.reason === "unavailable")) throw error;
  const signal = AbortSignal.any([stopping, AbortSignal.timeout(TIMEOUT_MS)]);
  const causes = await Promise.all(urls.map((url) => askForCause(url, ca, signal).catch(ignoring(isLibraryError))));
  const cause = causes.find(Boolean);
  if (cause) error.message = `The server cannot reach its database. ${cause}`;
  throw error;
}
