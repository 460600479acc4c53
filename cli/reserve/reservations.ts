import type { Controller, Reservation, ReservationInfo, ReservationTerms, ReserveOptions } from "../../client/index.ts";
import { MusterError } from "../../schemas/errors.ts";
import { reportLabFault, UsageProblem } from "../exit-codes.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { collect, withController } from "../remote/requests.ts";
import { inOwnPool, reservationFor } from "../remote/targets.ts";
import { stopping } from "../stop-signal.ts";
import { printToStderr, waitingFor } from "../terminal.ts";

export interface QueueFlags extends RemoteFlags {
  priority?: number;
  startWithin?: number;
  lease?: number;
  wait?: boolean;
  keepConsole?: boolean;
  /** Which serial port. */
  uart?: string;
  share?: boolean;
}

const RECORD_EXIT_MS = 15_000;

type DeviceTarget = Pick<ReservationTerms, "selector" | "device_id">;

export function isTaskId(target: string): boolean {
  return /^t_[0-9a-z]+$/.test(target);
}

export async function resolveTarget(controller: Controller, target: string): Promise<DeviceTarget> {
  // An empty target is most often a shell variable that was not set.
  if (!target.trim()) throw new UsageProblem("Say which device, with a selector or a name.");
  if (/[=!(,]/.test(target)) return { selector: await inOwnPool(controller, target) };
  return { device_id: (await controller.request("devices/resolve", { reference: target })).device_id };
}

export async function resolveTaskId(controller: Controller, reference: string): Promise<string> {
  return (await controller.request("tasks/resolve", { reference })).task_id;
}

export function listReservations(controller: Controller, target: DeviceTarget): Promise<ReservationInfo[]> {
  return collect(controller.list("reservations/list", target));
}

/** The id of the reservation that the target names, or that holds that device. The default is MUSTER_RESERVATION. */
export async function findReservation(controller: Controller, target?: string, inherited?: string): Promise<string> {
  const reference = target ?? inherited;
  if (reference === undefined) throw new UsageProblem("Name a reservation or a device, or set MUSTER_RESERVATION.");
  if (target === undefined || isTaskId(target)) return resolveTaskId(controller, reference);
  const [first, ...others] = await listReservations(controller, await resolveTarget(controller, target));
  const inOneGroup = first?.group && others.every(({ group }) => group === first.group);
  if (first && others.length === 0) return first.task_id;
  if (inOneGroup) return first.group as string;
  const fault = first
    ? `${others.length + 1} reservations hold ${target}. Name one.`
    : `Nobody has reserved ${target}.`;
  throw new MusterError(first ? "conflict" : "not_found", `${fault} See \`muster reservations list\`.`);
}

export function waitForDevice(
  controller: Controller,
  terms: Partial<ReservationTerms>,
  flags: QueueFlags,
  signal: AbortSignal,
  onWaiting?: ReserveOptions["onWaiting"],
): Promise<Reservation> {
  const { priority, startWithin: start_within_ms, lease: lease_ms, wait } = flags;
  const keep_console = flags.keepConsole === false ? false : undefined;
  const ownHint = (message: string): string =>
    message.includes(controller.profile.key_id)
      ? " To use a reservation of yours, give its id to `muster console`."
      : "";
  return controller.reserve(
    { ...terms, priority, start_within_ms, lease_ms, require_match: !wait, keep_console },
    {
      signal,
      onWaiting: onWaiting ?? (({ message }) => printToStderr(`muster: Waiting. ${message}${ownHint(message)}`)),
    },
  );
}

/** Takes up a reservation that exists already. Whether it stores its consoles was settled when it was made. */
export async function joinReservation(controller: Controller, id: string, flags: QueueFlags): Promise<Reservation> {
  const reservation = await controller.reservation(id);
  if (flags.keepConsole !== false || reservation.info.keep_console === false) return reservation;
  throw new UsageProblem(
    `--no-keep-console cannot change ${id}, which was made without it. Reserve again, with that flag.`,
  );
}

/** Uses a reservation that was named, or MUSTER_RESERVATION if that holds the target. Otherwise it makes one. */
export async function findOrReserve(
  controller: Controller,
  target: string | undefined,
  flags: QueueFlags & { reservation?: string; as?: string },
  signal: AbortSignal,
): Promise<{ reservation: Reservation; own: boolean }> {
  if (target === undefined || isTaskId(target)) {
    const id = await findReservation(controller, target, flags.reservation);
    return {
      reservation: await joinReservation(controller, await reservationFor(controller, id, flags.as), flags),
      own: false,
    };
  }
  if (flags.as !== undefined)
    throw new UsageProblem("--as names a role in a reservation. Give it or a device, not both.");
  const device = await resolveTarget(controller, target);
  const { reservation: inherited } = flags;
  const held =
    inherited &&
    (await listReservations(controller, device)).find(
      ({ task_id, group }) => task_id.startsWith(inherited) || group?.startsWith(inherited),
    );
  if (held) return { reservation: await joinReservation(controller, held.task_id, flags), own: false };
  const reservation = await waitForDevice(controller, { ...device, client_lease_ms: flags.lease }, flags, signal);
  return { reservation, own: true };
}

/** Runs a command that holds a device. Like `muster run`, it exits with 125 for a fault of the lab or of Muster. */
export async function runForExitCode(
  flags: RemoteFlags,
  signal: AbortSignal,
  work: (controller: Controller) => Promise<number>,
): Promise<void> {
  try {
    process.exitCode = await withController(flags, work);
  } catch (error) {
    process.exitCode = reportLabFault(error, signal);
  }
}

/** Resolves when the signal aborts. Rejects, with the reason, if the reservation ends first. */
export async function whileHeld(reservation: Reservation, signal: AbortSignal): Promise<void> {
  const info = await reservation.ended({ signal }).catch((error: unknown) => {
    if (!signal.aborted) throw error;
  });
  if (info) throw new MusterError("lease_lost", info.summary);
}

/** If the server stays out of reach, the reservation ends with its lease or its time. Only an exit code is retried. */
export async function releaseOrWarn(reservation: Reservation, exitCode?: number): Promise<void> {
  const releasing = reservation.release({ retryMs: exitCode === undefined ? 0 : RECORD_EXIT_MS, exitCode });
  await waitingFor(`${reservation.id} to be released`, releasing).catch((error: Error) => {
    const cause = stopping.aborted ? "" : error.message;
    printToStderr(`muster: ${reservation.id} was not released, and will end by itself. ${cause}`.trim());
  });
}
