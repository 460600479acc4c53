import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";
import type { WebSocket } from "ws";
import { pipeToTcp, sendMessage } from "../../client/console/stream-socket.ts";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import { pause } from "../../system/async.ts";
import { CannotStart } from "../process/executable.ts";
import type { ListenObserver } from "../process/listen-observer.ts";
import { connectWithKey, requireKeyOnPort } from "./signed-tcp.ts";

const LOOPBACK = "127.0.0.1";
/** How long a program that has just been started may take to listen. */
const LISTEN_MS = 5000;
const RETRY_MS = 100;
const SHARE = "To leave it open to them, give the action `share_forward: true` in the host's config.";

/** The ports of running actions, whose programs may not be listening yet. */
const taken = new Set<number>();

function ignoreRefusal(error: NodeJS.ErrnoException): undefined {
  if (["ECONNREFUSED", "ECONNRESET", "ETIMEDOUT"].includes(error.code ?? "")) return undefined;
  throw error;
}

/**
 * The loopback port of a running action, which was free at its start. If it is guarded, the program's socket gets a
 * key before it listens, and the kernel then lets only the agent connect.
 */
export class ForwardedPort implements ListenObserver {
  readonly number: number;
  readonly #key: Buffer | undefined;
  readonly #failure = new AbortController();
  #keyed = false;

  static async claim(declared: number | "auto", guarded: boolean): Promise<ForwardedPort> {
    const probe = createServer().listen(declared === "auto" ? 0 : declared, LOOPBACK);
    const failure = await once(probe, "listening").then(() => undefined, messageOf);
    const number = (probe.address() as AddressInfo | null)?.port ?? 0;
    await new Promise((closed) => probe.close(closed));
    if (!failure && !taken.has(number)) return new ForwardedPort(number, guarded);
    if (!failure && declared === "auto") return ForwardedPort.claim(declared, guarded);
    throw new Problem(
      `Port ${declared} of the host is not free (${failure ?? "another action has it"}). ` +
        "In the host's config, use `forward: auto` and give the program {forward}.",
    );
  }

  private constructor(number: number, guarded: boolean) {
    this.number = number;
    this.#key = guarded ? randomBytes(32) : undefined;
    taken.add(number);
  }

  /** Aborts if the port cannot be guarded, with the error that fails the action. */
  get failed(): AbortSignal {
    return this.#failure.signal;
  }

  inspect(socket: number): void {
    if (this.#key && requireKeyOnPort(socket, this.number, this.#key)) this.#keyed = true;
  }

  onFailure(cause: unknown): void {
    const problem = `The host cannot close port ${this.number} to its other users (${messageOf(cause)}).`;
    const advice = `Under systemd, run \`muster agent install\` again. In a container, add CAP_SYS_PTRACE. ${SHARE}`;
    this.#failure.abort(new CannotStart(`${problem} ${advice}`, { cause }));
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
      const tcp = await this.#tryToConnect().catch(ignoreRefusal);
      if (tcp) return tcp;
    }
    const silent = `The action does not listen on port ${this.number} of the host's ${LOOPBACK}.`;
    const daemon = ` If a daemon listens for it, as adb's server does, the port cannot be closed to other users. ${SHARE}`;
    throw new MusterError("conflict", this.#key && !this.#keyed ? silent + daemon : silent);
  }

  async #tryToConnect(): Promise<Socket | undefined> {
    if (this.#key) return this.#keyed ? connectWithKey(this.number, this.#key) : undefined;
    const tcp = connect({ host: LOOPBACK, port: this.number, noDelay: true, allowHalfOpen: true });
    await once(tcp, "connect");
    return tcp;
  }
}
