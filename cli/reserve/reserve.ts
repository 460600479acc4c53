import type { Reservation } from "../../client/index.ts";
import { CLIENT_LEASE_MS } from "../../client/tasks/run.ts";
import type { Labels } from "../../schemas/fields.ts";
import { LAB_FAULT_EXIT_CODE } from "../exit-codes.ts";
import { musterCommand } from "../self-invocation.ts";
import { stopSignal } from "../stop-signal.ts";
import { print, printJson, printToStderr } from "../terminal.ts";
import { runWhileHeld } from "./child.ts";
import {
  type QueueFlags,
  releaseOrWarn,
  resolveTarget,
  runForExitCode,
  waitForDevice,
  whileHeld,
} from "./reservations.ts";

interface ReserveFlags extends QueueFlags {
  for?: number;
  label?: Labels;
}

async function runCommand(
  reservation: Reservation,
  command: string[],
  flags: ReserveFlags,
  signal: AbortSignal,
): Promise<number> {
  const onNotice = (message: string): void => printToStderr(`muster: ${message}`);
  const { url } = await reservation.serve("rfc2217://", { port: flags.uart, share: flags.share, onNotice });
  const variables = { MUSTER_SERIAL_URL: url, MUSTER_DEVICE_ID: reservation.info.device_id ?? "" };
  return runWhileHeld(reservation, command, variables, flags, signal);
}

export function reserve(target: string, command: string[], flags: ReserveFlags): Promise<void> {
  const signal = stopSignal();
  return runForExitCode(flags, signal, async (controller) => {
    const outlives = flags.for !== undefined && command.length === 0;
    const lease = { [outlives ? "waiting_lease_ms" : "client_lease_ms"]: flags.lease ?? CLIENT_LEASE_MS };
    const terms = {
      ...(await resolveTarget(controller, target)),
      ...lease,
      for_ms: flags.for,
      labels: flags.label,
      runs_command: command.length > 0 || undefined,
    };
    const reservation = await waitForDevice(controller, terms, flags, signal);
    const { id, info } = reservation;
    printToStderr(`muster: ${info.summary}`);
    // A command that is cut short is recorded as a lab fault.
    let exitCode = command.length > 0 ? LAB_FAULT_EXIT_CODE : undefined;
    try {
      if (command.length > 0) {
        exitCode = await runCommand(reservation, command, flags, signal);
        return exitCode;
      }
      if (flags.json) printJson(info);
      else print(id);
      printToStderr(
        `muster: Open its console with \`${musterCommand()} console ${id}\`, or export MUSTER_RESERVATION=${id}`,
      );
      if (!outlives) await whileHeld(reservation, signal);
      return 0;
    } finally {
      if (!outlives) await releaseOrWarn(reservation, exitCode);
    }
  });
}
