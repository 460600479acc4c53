import { EventEmitter, once } from "node:events";
import { backoffMs } from "../../client/transport/backoff.ts";
import { MusterError, Problem } from "../../schemas/errors.ts";
import type { HostEvent } from "../../schemas/operations/host.ts";
import type { OperationName, RequestOf, ResultOf } from "../../schemas/operations/index.ts";
import { unlessAborted } from "../../system/async.ts";
import { reportBug } from "../../system/bugs.ts";
import type { Link } from "./dialer.ts";
import { isWorthRetrying } from "./failures.ts";

/** The pauses between these double from a second, so a request that meets a bug is given up after over two minutes. */
const TRIES_AFTER_BUG = 8;

/** The server hit a bug at every try. This is no refusal, so whatever was to be sent should be kept. */
export class ServerBug extends Problem {
  override name = "ServerBug";
}

export function hasCode(error: unknown, ...codes: MusterError["code"][]): boolean {
  return error instanceof MusterError && codes.includes(error.code);
}

function giveUp(): ServerBug {
  const error = new ServerBug(`The server hit a bug at each of ${TRIES_AFTER_BUG} tries of a request. See its log.`);
  reportBug(error);
  return error;
}

export interface Persistence {
  signal: AbortSignal;
  longestPauseMs?: number;
  /** Hears of each failure on a link that is still open. It may throw, to give up. */
  onSetback?(error: unknown, failures: number): void;
}

/** The server as work sees it: whichever link is up, through every outage. */
export class ServerLink extends EventEmitter<{ linked: []; event: [HostEvent] }> {
  #link: Link | undefined;

  constructor() {
    super();
    // Every device and every attempt listens.
    this.setMaxListeners(0);
  }

  get online(): boolean {
    return this.#link?.connection.open ?? false;
  }

  attach(link: Link): void {
    if (link === this.#link) return;
    this.#link = link;
    link.events.on("event", (event) => this.emit("event", event));
    this.emit("linked");
  }

  /**
   * Repeats the work until the server answers or refuses it. Rejects with the signal's reason once that aborts, and with
   * ServerBug if repeating is no use.
   */
  async persist<T>(work: (link: Link) => Promise<T>, persistence: Persistence): Promise<T> {
    const { signal, longestPauseMs = Infinity, onSetback } = persistence;
    for (let failures = 0, bugs = 0; ; ) {
      while (!this.online) await this.#nextLink(signal);
      signal.throwIfAborted();
      const link = this.#link as Link;
      try {
        return await unlessAborted(work(link), signal);
      } catch (error) {
        signal.throwIfAborted();
        if (!link.connection.open) continue;
        if (!isWorthRetrying(error) && !hasCode(error, "revoked")) throw error;
        onSetback?.(error, failures + 1);
        let asked = (error instanceof MusterError && error.retryAfterMs) || 0;
        if (hasCode(error, "internal")) {
          asked = 1000 * 2 ** bugs;
          if (++bugs === TRIES_AFTER_BUG) throw giveUp();
        }
        await unlessAborted(this.#rest(Math.min(asked + backoffMs(failures++), longestPauseMs)), signal);
      }
    }
  }

  request<N extends OperationName<"host">>(
    operation: N,
    fields: RequestOf<"host", N>,
    signal: AbortSignal,
    timeoutMs?: number,
  ): Promise<ResultOf<"host", N>> {
    return this.persist(({ connection }) => connection.request(operation, fields, timeoutMs), { signal });
  }

  /** A new link cuts the pause short. */
  #rest(ms: number): Promise<void> {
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

  async #nextLink(signal: AbortSignal): Promise<void> {
    await once(this, "linked", { signal }).catch(() => signal.throwIfAborted());
  }
}
