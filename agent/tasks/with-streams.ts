import { MusterError } from "../../schemas/errors.ts";
import type { ActionContext } from "../actions/action-context.ts";
import { type Job, perform } from "../actions/perform.ts";
import type { Action } from "../config/actions-of-device.ts";
import type { Answer } from "../streams/stream-dialer.ts";
import type { AttemptInfo } from "../workspace/journal.ts";
import type { WorkContext } from "./work-context.ts";

/** Performs an action, and meanwhile lets its holder reach what it offers: a reservation's consoles, or its port. */
export async function performReachably(
  site: WorkContext,
  ticket: AttemptInfo,
  action: Action,
  bench: ActionContext,
  job: Job,
): Promise<unknown> {
  const port =
    action.forward && (await (await import("../streams/forwarded-port.ts")).ForwardedPort.claim(action.forward));
  const answer: Answer = (socket, wish, ended) => {
    if (wish.type === "console" && job.reservation) return job.reservation.ports.attach(socket, wish);
    if (wish.type === "forward" && port) return port.attach(socket, ended);
    throw new MusterError("forbidden", `The action ${action.name} declares no port to forward, in its host's config.`);
  };
  try {
    // Not sooner: what the board says while the inputs are fetched is from before the action.
    await bench.hold.recorder?.beginAction(action);
    const work = (): Promise<unknown> => perform(action, bench, port ? { ...job, forward: port.number } : job);
    return await site.switchboard.during(ticket.lease_id, answer, work);
  } finally {
    if (port) port.release();
  }
}
