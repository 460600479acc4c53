import type { Controller } from "../../client/index.ts";
import type { PowerTarget } from "../../client/tasks/power.ts";
import type { PowerCommand } from "../../schemas/entities/power.ts";
import { MusterError } from "../../schemas/errors.ts";
import { UsageProblem } from "../exit-codes.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { reservationFor } from "../remote/targets.ts";
import { isTaskId, resolveTarget, runForExitCode } from "../reserve/reservations.ts";
import { stopSignal, withGrace } from "../stop-signal.ts";
import { print, printJson, printToStderr } from "../terminal.ts";

interface PowerFlags extends RemoteFlags {
  reservation?: string;
  as?: string;
}

const STILL_SWITCHING = "Not waiting any longer. The host finishes a switching that it has begun.";

async function onlyDevice(controller: Controller, target: string): Promise<string> {
  const { device_id, selector } = await resolveTarget(controller, target);
  if (device_id) return device_id;
  const found: string[] = [];
  for await (const device of controller.list("devices/list", { selector })) {
    if (device.state !== "retired" && found.push(device.device_id) > 1) break;
  }
  if (found[0] && found.length === 1) return found[0];
  const fault = found[0] ? `Several devices match ${target}. Name one.` : `No device matches ${target}.`;
  throw new MusterError(found[0] ? "conflict" : "not_found", `${fault} See \`muster devices list\`.`);
}

async function targetOf(controller: Controller, target: string | undefined, flags: PowerFlags): Promise<PowerTarget> {
  if (target === undefined || isTaskId(target))
    return { reservation: await reservationFor(controller, target ?? (flags.reservation as string), flags.as) };
  const device_id = await onlyDevice(controller, target);
  if (!flags.reservation) return { device_id };
  // Under `muster reserve`, a command may name a device that it holds.
  const { task_id: own } = await controller.request("tasks/resolve", { reference: flags.reservation });
  const { items } = await controller.request("reservations/list", { device_id });
  const held = items.find(({ state, task_id, group }) => state === "held" && [task_id, group].includes(own));
  return held ? { reservation: held.task_id } : { device_id };
}

export async function power(command: PowerCommand, target: string | undefined, flags: PowerFlags): Promise<void> {
  if (target === undefined && !flags.reservation)
    throw new UsageProblem("Name a device or a reservation, or set MUSTER_RESERVATION.");
  if (flags.as !== undefined && target !== undefined && !isTaskId(target))
    throw new UsageProblem("--as picks a device of a reservation. Leave it out, or leave out the device.");
  const signal = stopSignal();
  await runForExitCode(flags, signal, async (controller) => {
    const switching = controller.power(await targetOf(controller, target, flags), command, {
      signal,
      onWaiting: ({ message }) => printToStderr(`muster: Waiting. ${message}`),
    });
    const state = await withGrace(switching, STILL_SWITCHING);
    if (flags.json) printJson({ state });
    else print(state);
    return 0;
  });
}
