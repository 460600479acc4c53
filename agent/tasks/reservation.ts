import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { ActionContext, ActionHandler } from "../actions/action-context.ts";
import type { Action } from "../config/device-actions.ts";
import { otherConsolesOf } from "../streams/console-ports.ts";
import type { PortRecorder } from "../streams/port-recorder.ts";
import { ReservedPorts } from "../streams/reserved-ports.ts";
import { StoredConsole } from "../streams/stored-console.ts";
import type { AttemptInfo } from "../workspace/journal.ts";
import { CLAIM_TIMEOUT_MS, claimLoop } from "./claim-loop.ts";
import { ReservedRuns } from "./reserved-runs.ts";
import type { AttemptScope, WorkContext } from "./work-context.ts";

const CLAIM_PAUSE_MS = 250;

/** The action `reserve`. It serves the device's consoles and services, and runs its holder's tasks under the reservation's lock. */
export function reservationHandler(
  work: WorkContext,
  parent: AttemptScope,
  action: Action,
  { device, lock, workspace }: ActionContext,
  { task_id, lease_id, keep_console }: AttemptInfo,
): ActionHandler {
  const stored: StoredConsole[] = [];
  const keeps = action.keep_console !== false && keep_console !== false;
  function store(recorder: PortRecorder): void {
    if (keeps) stored.push(new StoredConsole(recorder, workspace.spool, () => device.resolved.spec.vars));
  }
  const ports = new ReservedPorts(device, lock, store, [undefined, ...(keeps ? otherConsolesOf(device) : [])]);
  const runs = new ReservedRuns(work, parent, { device, lock });
  return {
    endsWithLease: true,
    setUp: (before) => ports.beginHook(before),
    attachConsole: (socket, request) => ports.attach(socket, request),
    async tearDown() {
      await ports.close();
      for (const each of stored) each.end();
    },
    // Rejects with the signal's reason, after the runs that were in progress have been cleaned up.
    async run(_context, { signal }) {
      signal.addEventListener("abort", () => void ports.close());
      lock.sharedPorts = ports;
      await ports.record();
      const request = () => ({ task_id, lease_id, serving: runs.serving, wait_ms: limits.longestWaitMs });
      const claim = () =>
        work.serverLink.request("reservations/claim", request(), signal, CLAIM_TIMEOUT_MS).catch((error: unknown) => {
          // A refusal means that the reservation is ending. Its lease will report that shortly.
          if (error instanceof MusterError || signal.aborted) return undefined;
          throw error;
        });
      const over = new AbortController();
      try {
        for await (const assignment of claimLoop({ claim, signal, longestPauseMs: CLAIM_PAUSE_MS }))
          await runs.run(assignment, AbortSignal.any([signal, over.signal]));
      } finally {
        over.abort();
        await runs.ended();
      }
      throw signal.reason;
    },
  };
}
