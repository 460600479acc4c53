import type { Reservation, ServeOptions } from "../../client/index.ts";
import { CLIENT_LEASE_MS } from "../../client/tasks/run.ts";
import type { Labels } from "../../schemas/fields.ts";
import { LAB_FAULT_EXIT_CODE, UsageProblem } from "../exit-codes.ts";
import { musterCommand } from "../self-invocation.ts";
import { stopSignal } from "../stop-signal.ts";
import { print, printJson, printToStderr } from "../terminal.ts";
import { runWhileHeld } from "./child.ts";
import { type QueueFlags, releaseOrWarn, runForExitCode, waitForDevice, whileHeld } from "./reservations.ts";
import { deviceTerms, membersOf, type RoleFlags, rolesOf } from "./roles.ts";

interface ReserveFlags extends QueueFlags, RoleFlags {
  for?: number;
  label?: Labels;
  labgrid?: boolean;
}

/** Serves each device's console, and returns the variables that lead a command to the devices. */
async function deviceVariables(reservation: Reservation, options: ServeOptions): Promise<NodeJS.ProcessEnv> {
  // Those of an outer reservation would not agree with MUSTER_RESERVATION.
  const variables: NodeJS.ProcessEnv = { MUSTER_SERIAL_URL: undefined, MUSTER_DEVICE_ID: undefined };
  for (const [role, each] of membersOf(reservation)) {
    const prefix = role ? `MUSTER_${role.toUpperCase()}` : "MUSTER";
    variables[`${prefix}_RESERVATION`] = each.id;
    variables[`${prefix}_SERIAL_URL`] = (await each.serve("rfc2217://", options)).url;
    variables[`${prefix}_DEVICE_ID`] = each.info.device_id ?? "";
  }
  return variables;
}

export async function reserve(first: string | undefined, rest: string[], flags: ReserveFlags): Promise<void> {
  const roles = rolesOf(flags);
  if (!roles && first === undefined)
    throw new UsageProblem("Say which device, with a selector or a name, or which several, with --as ROLE:TARGET.");
  // With roles there is no target, so the first argument begins the command.
  const command = roles && first !== undefined ? [first, ...rest] : rest;
  const dashes = process.argv.indexOf("--");
  if (roles && command.length !== (dashes < 0 ? 0 : process.argv.length - dashes - 1))
    throw new UsageProblem(
      `With --as, each role has its own target, and a command follows --. Remove or move ${first}.`,
    );
  // A mistake in the suite's files should stop the command before the wait for a device, not after it.
  const suite = flags.labgrid
    ? new (await import("./labgrid/suite.ts")).LabgridSuite(command, roles && [...roles.keys()])
    : undefined;
  const signal = stopSignal();
  return runForExitCode(flags, signal, async (controller) => {
    const outlives = flags.for !== undefined && command.length === 0;
    const lease = { [outlives ? "waiting_lease_ms" : "client_lease_ms"]: flags.lease ?? CLIENT_LEASE_MS };
    const terms = {
      ...(await deviceTerms(controller, first, flags)),
      ...lease,
      for_ms: flags.for,
      labels: flags.label,
      runs_command: command.length > 0 || undefined,
    };
    const reservation = await waitForDevice(controller, terms, flags, signal);
    const { id, info } = reservation;
    printToStderr(`muster: ${info.summary}`);
    for (const { role, device_name, device_id } of info.members ?? [])
      printToStderr(`muster: ${role} is ${device_name} (${device_id}).`);
    // A command that is cut short is recorded as a lab fault.
    let exitCode = command.length > 0 ? LAB_FAULT_EXIT_CODE : undefined;
    try {
      if (command.length > 0) {
        const onNotice = (message: string): void => printToStderr(`muster: ${message}`);
        const options = { port: flags.uart, share: flags.share, onNotice };
        const labgrid = await suite?.connect(controller, reservation, options);
        const variables = { ...(await deviceVariables(reservation, options)), ...labgrid };
        exitCode = await runWhileHeld(reservation, suite?.command ?? command, variables, flags, signal);
        return exitCode;
      }
      if (flags.json) printJson(info);
      else print(id);
      const as = info.members ? ` --as ${info.members[0]?.role}` : "";
      printToStderr(
        `muster: Open its console with \`${musterCommand()} console ${id}${as}\`, or export MUSTER_RESERVATION=${id}`,
      );
      if (!outlives) await whileHeld(reservation, signal);
      return 0;
    } finally {
      suite?.cleanUp();
      if (!outlives) await releaseOrWarn(reservation, exitCode);
    }
  });
}
