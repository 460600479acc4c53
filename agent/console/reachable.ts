import { MusterError } from "../../schemas/errors.ts";
import type { Action } from "../config/actions-of-device.ts";
import type { Bench } from "../work/bench.ts";
import type { Ticket } from "../work/journal.ts";
import { type Job, perform } from "../work/perform.ts";
import type { Site } from "../work/site.ts";
import type { Answer } from "./switchboard.ts";

/** Performs an action, and meanwhile lets its holder reach what it offers: a reservation's consoles, or its port. */
export async function performReachably(
  site: Site,
  ticket: Ticket,
  action: Action,
  bench: Bench,
  job: Job,
): Promise<unknown> {
  const port = action.forward && (await (await import("./forward.ts")).ForwardedPort.claim(action.forward));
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
