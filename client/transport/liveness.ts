import type { TLSSocket } from "node:tls";
import { MusterError } from "../../schemas/errors.ts";
import { pause, withTimeLimit } from "../../system/async.ts";
import { ignoring, isAbortOf, isProblem } from "../../system/bugs.ts";
import { backoffMs } from "./backoff.ts";
import { bytesReceived } from "./pinning.ts";

const POLL_MS = 100;
const FIRST_PROBE_MS = 4000;
const LONGEST_PROBE_MS = 20_000;
/** A server that was paused answers the old connection and the new one at about the same time. */
const LEAST_GRACE_MS = 1000;
/** The other end sees nothing of a record until all of it has arrived, and on a slow link 16 KiB take many seconds. */
const RECORD_BYTES = 2048;

export interface LivenessOptions {
  socket: TLSSocket;
  /** Sends something that the server answers at once, whatever it is busy with. */
  ping(): void;
  /** Opens a second connection by the same route, as far as the server itself, and closes it. */
  probe(signal: AbortSignal): Promise<void>;
  onDead(): void;
  /** Whether this end has stopped reading, so that silence means nothing. */
  paused?(): boolean;
}

/**
 * Tells a connection that a NAT or firewall has forgotten from one that is only slow. No timeout can, so it compares:
 * the connection is dead if a ping gets no byte back while a second connection, opened later, gets through.
 */
export class Liveness {
  readonly #options: LivenessOptions;
  readonly #closed = new AbortController();
  /** When the check in progress stops waiting for its ping alone. Infinity between checks. */
  #probeAt = Infinity;
  #lastPingMs = 0;

  constructor(options: LivenessOptions) {
    this.#options = options;
    options.socket.once("close", () => this.#closed.abort()).setMaxSendFragment(RECORD_BYTES);
  }

  /** Starts a check, or hastens the one in progress. The ping gets `patienceMs` more than the last one took. */
  check(patienceMs: number): void {
    const idle = this.#probeAt === Infinity;
    this.#probeAt = Math.min(this.#probeAt, performance.now() + patienceMs + this.#lastPingMs);
    if (idle) void this.#run().catch(ignoring(isAbortOf(this.#closed.signal)));
  }

  async #run(): Promise<void> {
    const { socket, ping, paused, onDead } = this.#options;
    const [sentAt, received] = [performance.now(), bytesReceived(socket)];
    const ended = new AbortController();
    let probing = false;
    let deadAt = Infinity;
    ping();
    try {
      for (;;) {
        // The time is taken first, so that a process that was frozen reads what has arrived before it judges.
        const now = performance.now();
        await pause(POLL_MS, this.#closed.signal);
        if (bytesReceived(socket) !== received || paused?.()) break;
        if (now >= deadAt) return onDead();
        if (probing || now < this.#probeAt) continue;
        probing = true;
        this.#probeUntilAnswered(ended.signal).then(
          (tookMs) => (deadAt = performance.now() + Math.max(LEAST_GRACE_MS, tookMs / 2)),
          ignoring(isAbortOf(ended.signal)),
        );
      }
      this.#lastPingMs = Math.min(performance.now() - sentAt, FIRST_PROBE_MS);
    } finally {
      this.#probeAt = Infinity;
      ended.abort();
    }
  }

  /** Resolves with how long the successful probe took. While none succeeds, a new connection would be no better. */
  async #probeUntilAnswered(signal: AbortSignal): Promise<number> {
    const timedOut = (): Error => new MusterError("unavailable", "The probe had no answer in time.");
    for (let failures = 0; ; failures++) {
      const startedAt = performance.now();
      const limitMs = Math.min(FIRST_PROBE_MS * (failures + 1), LONGEST_PROBE_MS);
      const probe = withTimeLimit(limitMs, timedOut, signal, this.#options.probe);
      if (await probe.then(() => true, ignoring(isProblem))) return performance.now() - startedAt;
      await pause(backoffMs(failures), signal);
    }
  }
}
