import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { constants } from "node:os";
import { resolve } from "node:path";
import { isatty } from "node:tty";
import type { Reservation } from "../../client/index.ts";
import { localProfilePath } from "../../client/profile.ts";
import { CLIENT_LEASE_MS } from "../../client/tasks/run.ts";
import { messageOf } from "../../schemas/errors.ts";
import type { Labels } from "../../schemas/fields.ts";
import { unlessAborted } from "../../system/async.ts";
import { SLOW_MS } from "../../system/slow-waits.ts";
import { LAB_FAULT_EXIT_CODE } from "../exit-codes.ts";
import { musterCommand } from "../self-invocation.ts";
import { divertSignals, stopSignal } from "../stop-signal.ts";
import { flushed, print, printJson, printToStderr } from "../terminal.ts";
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

/** What a shell gives for a command that it cannot run. */
const NOT_FOUND = 127;
const KILL_AFTER_MS = 10_000;

/** A command that loses its device is stopped: whatever it went on to report would not be about the board. */
async function runCommand(
  reservation: Reservation,
  [program, ...args]: string[],
  flags: ReserveFlags,
  signal: AbortSignal,
): Promise<number> {
  const onNotice = (message: string): void => printToStderr(`muster: ${message}`);
  const { url } = await reservation.serve("rfc2217://", { port: flags.uart, share: flags.share, onNotice });
  // A profile is given by its path, which must outlast a change of folder, or in full.
  const profile = flags.profile ?? localProfilePath(flags.dataDir);
  const env = {
    ...process.env,
    MUSTER_PROFILE: existsSync(profile) ? resolve(profile) : profile,
    MUSTER_RESERVATION: reservation.id,
    MUSTER_SERIAL_URL: url,
    MUSTER_DEVICE_ID: reservation.info.device_id ?? "",
  };
  // The command's output must follow what has been printed here.
  await unlessAborted(flushed(), signal);
  const child = spawn(program as string, args, { stdio: "inherit", env });
  let forwarded = false;
  function forward(name: NodeJS.Signals, repeated: boolean): void {
    // A terminal sends Ctrl-C to the command by itself, and a debugger or a shell carries on after any number of them.
    if (name === "SIGINT" && isatty(0)) return;
    child.kill(forwarded && repeated ? "SIGKILL" : name);
    const waiting = `Waiting for ${program} to end. Another signal kills it.`;
    if (!forwarded) setTimeout(() => finished.signal.aborted || onNotice(waiting), SLOW_MS).unref();
    forwarded = true;
  }
  const finished = new AbortController();
  const exited = divertSignals(forward, once(child, "exit"))
    .then(
      ([code, name]) => (code as number | null) ?? 128 + constants.signals[name as NodeJS.Signals],
      (error: unknown) => {
        onNotice(`Cannot run ${program} (${messageOf(error)}).`);
        return NOT_FOUND;
      },
    )
    .finally(() => finished.abort());
  try {
    await whileHeld(reservation, finished.signal);
    return await exited;
  } catch (error) {
    child.kill();
    setTimeout(() => child.kill("SIGKILL"), KILL_AFTER_MS).unref();
    await exited;
    throw error;
  }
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
