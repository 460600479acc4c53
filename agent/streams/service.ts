import { once } from "node:events";
import { connect } from "node:net";
import type { WebSocket } from "ws";
import { pipeToTcp, sendMessage } from "../../client/console/stream-socket.ts";
import { MusterError } from "../../schemas/errors.ts";
import { withTimeLimit } from "../../system/async.ts";
import { serviceAddress } from "../config/device-values.ts";
import type { DeviceSpec } from "../discovery/device-spec.ts";

const CONNECT_MS = 10_000;
/** A board that loses its power closes no connection. Probes find that out, once it has been idle this long. */
const KEEPALIVE_MS = 15_000;

/**
 * Joins a stream to one of the device's services. The name is all that the server can choose. The address must not
 * leave the host, so a failure is reported by its code alone.
 */
export async function attachService(
  socket: WebSocket,
  spec: DeviceSpec,
  name: string,
  ended: AbortSignal,
): Promise<void> {
  const address = serviceAddress(spec, name);
  if (!address) throw new MusterError("not_found", `${spec.name} has no service ${name} in its host's config.`);
  const unreachable = (code: string): MusterError =>
    new MusterError(
      "conflict",
      `The host cannot reach the service ${name} of ${spec.name} (${code}). Check that the board is on and has booted.`,
    );
  const tcp = connect({ ...address, noDelay: true, allowHalfOpen: true });
  tcp.on("error", () => tcp.destroy()).setKeepAlive(true, KEEPALIVE_MS);
  // Without this, a service that reads nothing would keep its connection after the reservation.
  const drop = (): void => void tcp.destroy();
  ended.addEventListener("abort", drop);
  tcp.once("close", () => ended.removeEventListener("abort", drop));
  try {
    const timedOut = (): Error => unreachable("ETIMEDOUT");
    await withTimeLimit(CONNECT_MS, timedOut, ended, (signal) =>
      once(tcp, "connect", { signal }).catch((error: NodeJS.ErrnoException) => {
        throw signal.reason ?? unreachable(error.code ?? "EIO");
      }),
    );
  } catch (error) {
    tcp.destroy();
    throw error;
  }
  if (socket.readyState !== socket.OPEN) return drop();
  sendMessage(socket, { type: "ready", offset: 0, received: 0 });
  pipeToTcp(socket, tcp);
}
