import { once } from "node:events";
import { connect, isIP, type Socket } from "node:net";
import { bareHostname, portOf } from "../../schemas/protocol/http.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import { causeOf, HopFailed } from "./hops.ts";

async function connectDirectly(url: string, signal: AbortSignal): Promise<Socket> {
  const host = bareHostname(url);
  const socket = connect({ host, port: portOf(url) }).on("error", ignoring(isLibraryError));
  let resolved = isIP(host) !== 0;
  socket.once("lookup", (error) => (resolved = !error));
  try {
    await once(socket, "connect", { signal });
    return socket;
  } catch (error) {
    socket.destroy();
    const cause = causeOf(error, signal);
    if (resolved) throw new HopFailed("TCP", url, cause, "Check that the server is running, and its port open.");
    throw new HopFailed("DNS", url, cause, "Check the name. If this network has a proxy, set HTTPS_PROXY.");
  }
}

/** A stream of bytes to the URL's host and port: through HTTPS_PROXY where that applies, or else directly. */
export async function connectTcp(url: string, signal: AbortSignal): Promise<Socket> {
  const setting = process.env.https_proxy || process.env.HTTPS_PROXY;
  const tunnel = setting && (await (await import("./proxy.ts")).tunnelIfProxied(setting, url, signal));
  return (tunnel || (await connectDirectly(url, signal))).setNoDelay(true);
}
