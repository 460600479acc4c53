import { once } from "node:events";
import type { AddressInfo, Server, Socket } from "node:net";
import { messageOf, Problem } from "../schemas/errors.ts";

/** Room for a whole fleet that comes back at once. The kernel may allow less. */
const BACKLOG = 16_384;

/** Starts listening and returns the port, which the system chooses for 0. `flag` is how a user changes the port. */
export async function listen(server: Server, host: string, port: number, flag: string): Promise<number> {
  try {
    await once(server.listen({ host, port, backlog: BACKLOG }), "listening");
  } catch (cause) {
    const advice =
      (cause as NodeJS.ErrnoException).code === "EADDRINUSE"
        ? `Stop the program that is using it, or choose another with ${flag}.`
        : `Check --listen and ${flag}.`;
    throw new Problem(`Cannot listen on port ${port} of ${host} (${messageOf(cause)}). ${advice}`, { cause });
  }
  return (server.address() as AddressInfo).port;
}

/** Where a connection comes from, with an IPv4 address in its usual form even on an IPv6 socket. */
export function addressOf(socket: Socket): string {
  return (socket.remoteAddress ?? "unknown").replace(/^::ffff:/, "");
}
