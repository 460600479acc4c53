import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";
import type { WebSocket } from "ws";
import { pipeToTcp, sendMessage } from "../../client/console/stream-socket.ts";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import { pause } from "../../system/async.ts";

const LOOPBACK = "127.0.0.1";
/** How long a program that has just been started may take to listen. */
const LISTEN_MS = 5000;
const RETRY_MS = 100;

/** The ports of running actions, whose programs may not be listening yet. */
const taken = new Set<number>();

function ignoreRefusal(error: NodeJS.ErrnoException): undefined {
  if (error.code === "ECONNREFUSED" || error.code === "ECONNRESET") return undefined;
  throw error;
}

/** The loopback port of a running action. It was free at the start, so what answers there is that action's program. */
export class ForwardedPort {
  readonly number: number;

  static async claim(declared: number | "auto"): Promise<ForwardedPort> {
    const probe = createServer().listen(declared === "auto" ? 0 : declared, LOOPBACK);
    const failure = await once(probe, "listening").then(() => undefined, messageOf);
    const number = (probe.address() as AddressInfo | null)?.port ?? 0;
    await new Promise((closed) => probe.close(closed));
    if (!failure && !taken.has(number)) return new ForwardedPort(number);
    if (!failure && declared === "auto") return ForwardedPort.claim(declared);
    throw new Problem(
      `Port ${declared} of the host is not free (${failure ?? "another action has it"}). ` +
        "In the host's config, use `forward: auto` and give the program {forward}.",
    );
  }

  private constructor(number: number) {
    this.number = number;
    taken.add(number);
  }

  release(): void {
    taken.delete(this.number);
  }

  async attach(socket: WebSocket, ended: AbortSignal): Promise<void> {
    const tcp = await this.#connect(ended);
    if (socket.readyState !== socket.OPEN) return void tcp.destroy();
    sendMessage(socket, { type: "ready", offset: 0, received: 0 });
    pipeToTcp(socket, tcp);
  }

  async #connect(signal: AbortSignal): Promise<Socket> {
    for (const deadline = performance.now() + LISTEN_MS; performance.now() < deadline; await pause(RETRY_MS, signal)) {
      const tcp = connect({ host: LOOPBACK, port: this.number, noDelay: true, allowHalfOpen: true });
      if (await once(tcp, "connect").catch(ignoreRefusal)) return tcp;
    }
    throw new MusterError("conflict", `The action does not listen on port ${this.number} of the host's ${LOOPBACK}.`);
  }
}
