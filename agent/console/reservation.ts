import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { Hook } from "../config/actions-of-device.ts";
import { runAttempt } from "../work/attempt.ts";
import type { Bench } from "../work/bench.ts";
import type { Ticket } from "../work/journal.ts";
import type { Lender, Site } from "../work/site.ts";
import { pause } from "../work/waiting.ts";
import { usesSerial } from "./port-use.ts";
import { Ports } from "./ports.ts";

const CLAIM_TIMEOUT_MS = limits.longestWaitMs + 30_000;
/** The least time between claims that bring nothing new. */
const CLAIM_PAUSE_MS = 250;

/** A device while it is reserved: its consoles, and the runs that take turns on the reservation's own hold. */
export class Reservation {
  readonly ports: Ports;
  readonly #site: Site;
  readonly #bench: Bench;
  readonly #ticket: Ticket;

  constructor(site: Site, bench: Bench, ticket: Ticket) {
    this.#site = site;
    this.#bench = bench;
    this.#ticket = ticket;
    this.ports = new Ports(bench.device, bench.hold);
  }

  /** Starts recording before a hook that may power the board on, unless the hook needs the port. */
  async listenBefore(hook: Hook | undefined): Promise<void> {
    if (!hook || !usesSerial(hook)) await this.ports.take();
  }

  /** Rejects with the signal's reason once that has aborted, and the run that was inside has been cleaned up. */
  async serve(signal: AbortSignal): Promise<never> {
    const { task_id, lease_id } = this.#ticket;
    const site = { ...this.#site, enclosing: signal };
    signal.addEventListener("abort", () => void this.ports.close());
    const { device, hold } = this.#bench;
    const lend: Lender = async () => ({ device, hold, giveBack: () => this.ports.take() });
    hold.recorder = this.ports;
    await this.ports.take();
    for (let lastLease: string | undefined; ; ) {
      signal.throwIfAborted();
      const claim = { task_id, lease_id, wait_ms: limits.longestWaitMs };
      const reply = await site.uplink
        .request("reservations/claim", claim, signal, CLAIM_TIMEOUT_MS)
        .catch((error: unknown) => {
          // A refusal means that the reservation is ending, which its own lease is about to say.
          if (!(error instanceof MusterError) && !signal.aborted) throw error;
        });
      const assignment = reply?.assignment;
      if (assignment && assignment.lease_id !== lastLease) {
        lastLease = assignment.lease_id;
        await runAttempt(site, lend, assignment);
      } else await pause(CLAIM_PAUSE_MS, signal);
    }
  }
}
