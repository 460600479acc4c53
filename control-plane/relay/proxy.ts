import { once } from "node:events";
import { type ClientOptions, WebSocket } from "ws";
import type { ServerAddress } from "../../schemas/entities/fleet.ts";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { StreamHello } from "../../schemas/protocol/stream.ts";
import { STAMP_BYTES, STREAM_PATH } from "../../schemas/protocol/stream-constants.ts";
import { caProtocol, FLEET_HTTP, SERVER_NAME, TLS_CURVES } from "../../schemas/protocol/tls.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import type { Authorities } from "../ca/authorities.ts";

export function hostnamesOf({ urls }: ServerAddress): string[] {
  return urls.map((url) => new URL(url).hostname);
}

/** Proxies a stream to the host's server, for a holder such as a browser. The hello's `hopped` prevents a loop. */
export async function proxyTo(
  server: ServerAddress,
  { inForce, newest }: Authorities,
  hello: StreamHello,
): Promise<WebSocket> {
  for (const hostname of hostnamesOf(server)) {
    const socket = new WebSocket(`wss://${hostname}:${server.http_port}${STREAM_PATH}`, {
      // The other server may be a step ahead of this one in a rotation, or a step behind.
      ca: inForce.map(({ certificate }) => certificate),
      ALPNProtocols: [FLEET_HTTP, caProtocol(newest.fingerprint)],
      servername: SERVER_NAME,
      ecdhCurve: TLS_CURVES,
      perMessageDeflate: false,
      maxPayload: limits.streamFrameBytes + STAMP_BYTES,
      handshakeTimeout: limits.connectMs,
    } as ClientOptions);
    socket.on("error", () => socket.terminate());
    if (!(await once(socket, "open").catch(ignoring(isLibraryError)))) continue;
    socket.send(JSON.stringify({ ...hello, hopped: true }));
    return socket;
  }
  throw new MusterError("unavailable", "The server that has the device's host is out of reach.");
}
