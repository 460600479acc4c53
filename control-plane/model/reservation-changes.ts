import type { HistoryEntry } from "../../schemas/entities/fleet.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { Change } from "../storage/entity.ts";
import type { ReservationRecord, WorkRecord } from "./work.ts";
import {
  andThen,
  finish,
  fromNow,
  type HostResult,
  lifecycleOf,
  requestStop,
  type WorkChange,
} from "./work-changes.ts";

const CAUSES = { released: "Its holder released it.", expired: "Its time ran out." };

export const DEVICE_RETIRED = "Its device was retired.";

/** The history's entry for the order that ended a task or reservation early. */
export function stopOrderOf({ history }: WorkRecord): HistoryEntry | undefined {
  return history.findLast(({ event }) => event === "request_stop" || event === "cancel");
}

/** The host has set the device up, so the holder may use it and its time begins. Its host ends it after `limitMs`. */
export function grant(reservation: ReservationRecord, limitMs?: number): Change<ReservationRecord> | undefined {
  const { state, lease, outlives_client } = reservation;
  const why = lease
    ? { cause: "The host has set the device up.", by: lease.host_id }
    : { cause: "Every device has been set up.", by: "server" };
  const step = lifecycleOf(reservation).step(state, { type: "grant" }, why);
  const now = Date.now();
  const after = (ms: number | undefined): Date | undefined => (ms === undefined ? undefined : new Date(now + ms));
  const hold_ms = reservation.hold_ms && Math.min(reservation.hold_ms, limitMs ?? Infinity);
  const times = { hold_ms, hold_until: after(hold_ms), latest_end: after(limitMs) };
  const detached = outlives_client && { client_lease_ms: undefined, client_expires_at: undefined };
  return step && { ...step, ...times, start_by: undefined, ...detached };
}

/** Refuses an end that the host would not keep to. */
export function extend(reservation: ReservationRecord, ms: number): Change<ReservationRecord> | undefined {
  const { _id, state, hold_until, latest_end } = reservation;
  const wanted = fromNow(ms);
  if (state !== "held" || !hold_until || hold_until >= wanted) return undefined;
  if (!latest_end || wanted <= latest_end) return { hold_until: wanted, hold_ms: ms };
  throw new MusterError(
    "conflict",
    `Its host ends ${_id} at ${latest_end.toISOString()} at the latest. Ask for less, reserve the device again after ` +
      "that, or raise the `timeout` of the action `reserve` in the host's config.",
  );
}

/** Ends a reservation by release or expiry. One not yet granted is just cancelled. An earlier stop is not replaced. */
export function endHold(
  reservation: ReservationRecord,
  how: keyof typeof CAUSES,
  by: string,
  exitCode?: number,
): WorkChange {
  const stop = requestStop(reservation, "cancelled", by, CAUSES[how]);
  return stop && reservation.state === "held" ? { ...stop, hold_ended: how, holder_exit_code: exitCode } : stop;
}

/** The verdict on a reservation that was released or expired, which its host reports as `cancelled`. */
function plannedResult(reservation: ReservationRecord, result: HostResult): HostResult {
  const { hold_ended, holder_exit_code: exit_code, runs_command } = reservation;
  const failed = { ...result, outcome: "failed", exit_code } as const;
  if (exit_code) return { ...failed, cause: "action", message: `The holder's command exited with ${exit_code}.` };
  if (runs_command && exit_code === undefined) {
    return hold_ended === "expired"
      ? { ...failed, cause: "timeout", message: "The reservation ran out of time before its command ended." }
      : { ...result, message: "The reservation was released before its command ended." };
  }
  return result.cause === "lab" ? failed : { ...result, outcome: "succeeded", exit_code, message: undefined };
}

export function finishReservation(reservation: ReservationRecord, result: HostResult): WorkChange {
  const { state, hold_ended, hold_until, latest_end, holder_exit_code: exit_code } = reservation;
  // It was to last as long as its host allows, and the host's timer starts a moment before the server's.
  const dueAtLimit = hold_until && latest_end && hold_until >= latest_end;
  if (result.cause === "timeout" && dueAtLimit && (state === "held" || hold_ended)) {
    const stopped: HostResult = { ...result, outcome: "cancelled", cause: undefined };
    return andThen(reservation, endHold(reservation, "expired", "server"), (next) =>
      finishReservation(next as ReservationRecord, stopped),
    );
  }
  if (!hold_ended || result.outcome !== "cancelled") return finish(reservation, { ...result, exit_code });
  // The order to stop was no cancellation, so it must not decide the cause.
  return finish({ ...reservation, stop: undefined }, plannedResult(reservation, result));
}
