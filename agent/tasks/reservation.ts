import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { pause } from "../../system/async.ts";
import type { ActionContext } from "../actions/action-context.ts";
import type { Hook } from "../config/actions-of-device.ts";
import { usesSerial } from "../streams/port-use.ts";
import { ReservedPorts } from "../streams/reserved-ports.ts";
import type { AttemptInfo } from "../workspace/journal.ts";
import { runAttempt } from "./attempt.ts";
import type { DeviceProvider, WorkContext } from "./work-context.ts";

const CLAIM_TIMEOUT_MS = limits.longestWaitMs + 30_000;
/** The least time between claims that bring nothing new. */
const CLAIM_PAUSE_MS = 250;

/** A device while it is reserved: its consoles, and the runs that take turns on the reservation's own hold. */
export class Reservation {
  readonly ports: ReservedPorts;
  readonly #site: WorkContext;
  readonly #bench: ActionContext;
  readonly #ticket: AttemptInfo;

  constructor(site: WorkContext, bench: ActionContext, ticket: AttemptInfo) {
    this.#site = site;
    this.#bench = bench;
    this.#ticket = ticket;
    this.ports = new ReservedPorts(bench.device, bench.hold);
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
    const lend: DeviceProvider = async () => ({ device, hold, giveBack: () => this.ports.take() });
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
