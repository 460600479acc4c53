import type { HostActor } from "../hosts/actor.ts";
import { Relay, type RelayParts } from "../relay/relay.ts";
import type { Handlers } from "../requests/routes.ts";
import type { SubmissionServices } from "../tasks/submission.ts";
import { endReservationsOf, reservationOperations } from "./operations.ts";
import { Runs } from "./runs.ts";
import { ReservationViews } from "./views.ts";

/** Reservations, the runs inside them, and the relay for consoles and forwarded ports. */
export function startReservations(parts: RelayParts & { httpPort(): number }) {
  const views = new ReservationViews(parts.work, parts.keys);
  const runs = new Runs(parts.work.tasks, parts.explain);
  return {
    controllerOperations: reservationOperations({ ...parts, views, watchers: runs.watchers }),
    hostOperations: {
      "reservations/claim": async (request, actor) => ({ assignment: await runs.claim(request, actor) }),
    } satisfies Partial<Handlers<"host", HostActor>>,
    forTasks: {
      admitRun: views.admitRun.bind(views),
      nameHolders: views.nameHolders.bind(views),
    } satisfies Partial<SubmissionServices>,
    endAllOf: (keyId: string, by: string) => endReservationsOf(parts.work, keyId, by),
    upgrade: new Relay({ ...parts, views, runs }).upgrade,
    stop: () => runs.stop(),
  };
}
