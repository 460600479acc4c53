import type { HistoryEntry } from "../../schemas/entities/fleet.ts";
import type { Change } from "../storage/entity.ts";
import type { ReservationRecord, WorkRecord } from "./work.ts";
import { finish, fromNow, type HostResult, lifecycleOf, requestStop, type WorkChange } from "./work-changes.ts";

const CAUSES = { released: "Its holder released it.", expired: "Its time ran out." };

export const DEVICE_RETIRED = "Its device was retired.";

/** The history's entry for the order that ended a task or reservation early. */
export function stopOrderOf({ history }: WorkRecord): HistoryEntry | undefined {
  return history.findLast(({ event }) => event === "request_stop" || event === "cancel");
}

/** The host has set the device up, so the holder may use it and its time begins. Its host ends it after `limitMs`. */
export function grant(reservation: ReservationRecord, _limitMs?: number): Change<ReservationRecord> | undefined {
  const { state, lease, hold_ms, outlives_client } = reservation;
  const why = lease
    ? { cause: "The host has set the device up.", by: lease.host_id }
    : { cause: "Every device has been set up.", by: "server" };
  const step = lifecycleOf(reservation).step(state, { type: "grant" }, why);
  const hold_until = hold_ms === undefined ? undefined : fromNow(hold_ms);
  const detached = outlives_client && { client_lease_ms: undefined, client_expires_at: undefined };
  return step && { ...step, hold_until, start_by: undefined, ...detached };
}

export function extend({ state, hold_until }: ReservationRecord, ms: number): Change<ReservationRecord> | undefined {
  const wanted = fromNow(ms);
  return state === "held" && hold_until && hold_until < wanted ? { hold_until: wanted, hold_ms: ms } : undefined;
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
  const { hold_ended, holder_exit_code: exit_code } = reservation;
  if (!hold_ended || result.outcome !== "cancelled") return finish(reservation, { ...result, exit_code });
  // The order to stop was no cancellation, so it must not decide the cause.
  return finish({ ...reservation, stop: undefined }, plannedResult(reservation, result));
}
