import type { Reservation, ServeOptions } from "../../client/index.ts";
import { CLIENT_LEASE_MS } from "../../client/tasks/run.ts";
import type { Labels } from "../../schemas/fields.ts";
import { LAB_FAULT_EXIT_CODE, UsageProblem } from "../exit-codes.ts";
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
import { parseRoles, resolveRoles } from "./roles.ts";

interface ReserveFlags extends QueueFlags {
  for?: number;
  label?: Labels;
  as?: string[];
  sameHost?: boolean;
  same?: string;
}

/** Serves each device's console, and returns the variables that lead a command to the devices. */
async function deviceVariables(reservation: Reservation, options: ServeOptions): Promise<NodeJS.ProcessEnv> {
  const roles = reservation.info.members?.map(
    ({ role }) => [`MUSTER_${role.toUpperCase()}`, reservation.role(role)] as const,
  );
  // Those of an outer reservation would not agree with MUSTER_RESERVATION.
  const variables: NodeJS.ProcessEnv = { MUSTER_SERIAL_URL: undefined, MUSTER_DEVICE_ID: undefined };
  for (const [prefix, each] of roles ?? [["MUSTER", reservation]]) {
    variables[`${prefix}_RESERVATION`] = each.id;
    variables[`${prefix}_SERIAL_URL`] = (await each.serve("rfc2217://", options)).url;
    variables[`${prefix}_DEVICE_ID`] = each.info.device_id ?? "";
  }
  return variables;
}

async function runCommand(
  reservation: Reservation,
  command: string[],
  flags: ReserveFlags,
  signal: AbortSignal,
): Promise<number> {
  const onNotice = (message: string): void => printToStderr(`muster: ${message}`);
  const variables = await deviceVariables(reservation, { port: flags.uart, share: flags.share, onNotice });
  return runWhileHeld(reservation, command, variables, flags, signal);
}

export async function reserve(first: string | undefined, rest: string[], flags: ReserveFlags): Promise<void> {
  const roles = flags.as && parseRoles(flags.as);
  if (!roles && first === undefined)
    throw new UsageProblem("Say which device, with a selector or a name, or which several, with --as ROLE:TARGET.");
  if (!roles && (flags.sameHost || flags.same !== undefined))
    throw new UsageProblem("--same-host and --same work only with --as. Add it, or leave them out.");
  // With roles there is no target, so the first argument begins the command.
  const command = roles && first !== undefined ? [first, ...rest] : rest;
  const dashes = process.argv.indexOf("--");
  if (roles && command.length !== (dashes < 0 ? 0 : process.argv.length - dashes - 1))
    throw new UsageProblem(
      `With --as, each role has its own target, and a command follows --. Remove or move ${first}.`,
    );
  const signal = stopSignal();
  return runForExitCode(flags, signal, async (controller) => {
    const outlives = flags.for !== undefined && command.length === 0;
    const lease = { [outlives ? "waiting_lease_ms" : "client_lease_ms"]: flags.lease ?? CLIENT_LEASE_MS };
    const terms = {
      ...(roles
        ? { roles: await resolveRoles(controller, roles), same_host: flags.sameHost, same: flags.same }
        : await resolveTarget(controller, first as string)),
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
        exitCode = await runCommand(reservation, command, flags, signal);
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
      if (!outlives) await releaseOrWarn(reservation, exitCode);
    }
  });
}
