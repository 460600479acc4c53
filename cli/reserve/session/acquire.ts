import type { Controller, Reservation } from "../../../client/index.ts";
import { CLIENT_LEASE_MS } from "../../../client/tasks/run.ts";
import type { Waiting } from "../../../schemas/entities/task.ts";
import { messageOf, Problem } from "../../../schemas/errors.ts";
import type { Labels } from "../../../schemas/fields.ts";
import { limits } from "../../../schemas/limits.ts";
import { pause } from "../../../system/async.ts";
import { ignoring, isAbortOf, isProblem } from "../../../system/bugs.ts";
import { UsageProblem } from "../../exit-codes.ts";
import { printToStderr } from "../../terminal.ts";
import {
  joinReservation,
  listReservations,
  type QueueFlags,
  resolveTarget,
  resolveTaskId,
  waitForDevice,
} from "../reservations.ts";
import { deviceTerms, membersOf, type RoleFlags, rolesOf } from "../roles.ts";

export interface SessionFlags extends QueueFlags, RoleFlags {
  reservation?: string;
  for?: number;
  label?: Labels;
  sharedId?: string;
}

const SHARED_ID_LABEL = "session";
const POLL_MS = 1000;

/** The reservation that the flags name, once it is known to hold what the target or the roles ask for. */
export async function inherit(
  controller: Controller,
  target: string | undefined,
  flags: SessionFlags,
): Promise<Reservation> {
  const reservation = await joinReservation(
    controller,
    await resolveTaskId(controller, flags.reservation as string),
    flags,
  );
  if (reservation.info.state !== "held") throw new Problem(reservation.info.summary);
  const members = membersOf(reservation);
  for (const [role, wanted] of rolesOf(flags) ?? (target === undefined ? [] : [[undefined, target] as const])) {
    const holders = await listReservations(controller, await resolveTarget(controller, wanted));
    const held = members.some(
      ([name, { id }]) => (!role || role === name) && holders.some(({ task_id }) => task_id === id),
    );
    if (held) continue;
    throw new UsageProblem(
      `${reservation.id} does not hold ${role ? `${role}:` : ""}${wanted}. Leave that out, or unset MUSTER_RESERVATION.`,
    );
  }
  return reservation;
}

async function peerHoldsDevice(controller: Controller, sharedId: string | undefined): Promise<boolean> {
  if (sharedId === undefined) return false;
  const query = { selector: `${SHARED_ID_LABEL}=${sharedId}`, states: ["running" as const], limit: 1 };
  return ((await controller.request("tasks/list", query).catch(ignoring(isProblem)))?.items.length ?? 0) > 0;
}

/**
 * Waits for the devices. The deadline is kept here and not by the server, since time spent behind a session with the
 * same shared id does not count: a test run may have more workers than the lab has boards.
 */
export async function acquire(
  controller: Controller,
  target: string | undefined,
  flags: SessionFlags,
  signal: AbortSignal,
): Promise<Reservation> {
  const { sharedId, startWithin, wait } = flags;
  const terms = {
    ...(await deviceTerms(controller, target, flags)),
    client_lease_ms: flags.lease ?? CLIENT_LEASE_MS,
    for_ms: flags.for,
    labels: { ...flags.label, ...(sharedId !== undefined && { [SHARED_ID_LABEL]: sharedId }) },
    runs_command: true as const,
  };
  const over = new AbortController();
  let waiting: Waiting | undefined;
  async function enforceDeadline(): Promise<void> {
    const limitMs = startWithin ?? limits.sessionUnservedMs;
    for (let since = performance.now(); !waiting || performance.now() - since < limitMs; ) {
      await pause(POLL_MS, over.signal);
      const queueing = startWithin === undefined && (wait || waiting?.reason === "busy");
      if (queueing || (await peerHoldsDevice(controller, sharedId))) since = performance.now();
    }
    over.abort(new Problem(`No device was granted within ${limitMs / 1000} s. ${waiting.message}`));
  }
  function onWaiting(now: Waiting): void {
    waiting = now;
    printToStderr(`muster: Waiting. ${now.message}`);
  }
  void enforceDeadline().catch(ignoring(isAbortOf(over.signal)));
  try {
    const stop = AbortSignal.any([signal, over.signal]);
    return await waitForDevice(controller, terms, { ...flags, startWithin: undefined }, stop, onWaiting);
  } catch (error) {
    throw over.signal.aborted ? new Problem(messageOf(over.signal.reason)) : error;
  } finally {
    over.abort();
  }
}
