import { EventEmitter, once } from "node:events";
import { backoffMs } from "../../client/transport/backoff.ts";
import { MusterError, Problem } from "../../schemas/errors.ts";
import type { HostEvent } from "../../schemas/operations/host.ts";
import type { OperationName, RequestOf, ResultOf } from "../../schemas/operations/index.ts";
import { unlessAborted } from "../../system/async.ts";
import { reportBug } from "../../system/bugs.ts";
import type { ConnectedServer } from "./dialer.ts";
import { isWorthRetrying } from "./failures.ts";

/** The pauses between these double from a second, so a request that meets a bug is given up after over two minutes. */
const TRIES_AFTER_BUG = 8;

/** The server hit a bug at every try. It did not refuse, so whatever was to be sent should be kept. */
export class ServerBug extends Problem {
  override name = "ServerBug";
}

export function hasCode(error: unknown, ...codes: MusterError["code"][]): boolean {
  return error instanceof MusterError && codes.includes(error.code);
}

function reportServerBug(): ServerBug {
  const error = new ServerBug(`The server hit a bug at each of ${TRIES_AFTER_BUG} tries of a request. See its log.`);
  reportBug(error);
  return error;
}

export interface PersistOptions {
  signal: AbortSignal;
  longestPauseMs?: number;
  /** Uses a new connection at once, without waiting until the server has this host's devices again. */
  urgent?: boolean;
  /** Called for each failure on a connection that is still open. It may throw, to give up. */
  onFailure?(error: unknown, failures: number): void;
}

/** How tasks and streams reach the server: it uses the current connection, and waits out each outage. */
export class ServerLink extends EventEmitter<{ connected: []; linked: []; event: [HostEvent] }> {
  #server: ConnectedServer | undefined;
  /** `#server`, or a later connection that has yet to be attached. */
  #newest: ConnectedServer | undefined;

  constructor() {
    super();
    // Every device and every attempt listens.
    this.setMaxListeners(0);
  }

  get online(): boolean {
    return this.#server?.connection.open ?? false;
  }

  attach(server: ConnectedServer): void {
    if (server === this.#server) return;
    this.#server = server;
    server.events.on("event", (event) => this.emit("event", event));
    this.#follow(server);
    this.emit("linked");
  }

  #follow(server: ConnectedServer): void {
    if (server === this.#newest) return;
    this.#newest = server;
    server.events.on("replaced", (next) => this.#follow(next));
    this.emit("connected");
  }

  /**
   * Repeats the work until the server answers or refuses it. Rejects with the signal's reason once that aborts, and with
   * ServerBug if repeating is no use.
   */
  async retryUntilAnswered<T>(work: (server: ConnectedServer) => Promise<T>, options: PersistOptions): Promise<T> {
    const { signal, longestPauseMs = Infinity, urgent, onFailure: onSetback } = options;
    const current = (): ConnectedServer | undefined => (urgent ? this.#newest : this.#server);
    for (let failures = 0, bugs = 0; ; ) {
      while (!current()?.connection.open)
        await once(this, urgent ? "connected" : "linked", { signal }).catch(() => signal.throwIfAborted());
      signal.throwIfAborted();
      const server = current() as ConnectedServer;
      try {
        return await unlessAborted(work(server), signal);
      } catch (error) {
        signal.throwIfAborted();
        if (!server.connection.open) continue;
        if (!isWorthRetrying(error) && !hasCode(error, "revoked")) throw error;
        onSetback?.(error, failures + 1);
        let delayMs = (error instanceof MusterError && error.retryAfterMs) || 0;
        if (hasCode(error, "internal")) {
          delayMs = 1000 * 2 ** bugs;
          if (++bugs === TRIES_AFTER_BUG) throw reportServerBug();
        }
        await unlessAborted(this.#pause(Math.min(delayMs + backoffMs(failures++), longestPauseMs)), signal);
      }
    }
  }

  request<N extends OperationName<"host">>(
    operation: N,
    fields: RequestOf<"host", N>,
    signal: AbortSignal,
    timeoutMs?: number,
  ): Promise<ResultOf<"host", N>> {
    return this.retryUntilAnswered(({ connection }) => connection.request(operation, fields, timeoutMs), { signal });
  }

  /** A new connection cuts the pause short. */
  #pause(ms: number): Promise<void> {
    return new Promise((resolve) => {
      const wake = (): void => {
        clearTimeout(timer);
        this.off("linked", wake);
        resolve();
      };
      const timer = setTimeout(wake, ms).unref();
      this.on("linked", wake);
    });
  }
}
