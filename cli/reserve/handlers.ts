import type { ReservationInfo } from "../../client/index.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { withController } from "../remote/requests.ts";
import { type Columns, printList, relativeTime } from "../remote/tables.ts";
import { escapeControls, print, printJson } from "../terminal.ts";
import { findReservation, listReservations } from "./reservations.ts";

type Flags = RemoteFlags & { reservation?: string };

const columns: Columns<ReservationInfo> = {
  ID: ({ task_id }) => task_id,
  STATE: ({ state }) => state,
  DEVICE: ({ device_name, members }) =>
    members?.map(({ role, device_name }) => `${role}:${device_name ?? "?"}`).join(" ") ?? device_name,
  HOLDER: ({ holder }) => `${holder.name} (${holder.key_id})`,
  ENDS: ({ state, ends_at }) => (state === "held" ? (ends_at ? relativeTime(ends_at) : "with its client") : undefined),
};

function show(info: ReservationInfo, { json }: RemoteFlags): void {
  if (json) printJson(info);
  else print(escapeControls(info.summary));
}

export function list(flags: RemoteFlags): Promise<void> {
  return withController(flags, async (controller) =>
    printList(flags, await listReservations(controller, {}), columns, "No device is reserved."),
  );
}

export function extend(target: string | undefined, flags: Flags & { for: number }): Promise<void> {
  return withController(flags, async (controller) => {
    const task_id = await findReservation(controller, target, flags.reservation);
    show(await controller.request("reservations/extend", { task_id, for_ms: flags.for }), flags);
  });
}

export function release(target: string | undefined, flags: Flags & { takeBack?: boolean }): Promise<void> {
  return withController(flags, async (controller) => {
    const task_id = await findReservation(controller, target, flags.reservation);
    show(await controller.request("reservations/release", { task_id, take_back: flags.takeBack }), flags);
  });
}
