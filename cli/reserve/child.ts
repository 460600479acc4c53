import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { constants } from "node:os";
import { resolve } from "node:path";
import { isatty } from "node:tty";
import type { Reservation } from "../../client/index.ts";
import { localProfilePath } from "../../client/profile.ts";
import { messageOf } from "../../schemas/errors.ts";
import { unlessAborted } from "../../system/async.ts";
import { SLOW_MS } from "../../system/slow-waits.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { musterCommand } from "../self-invocation.ts";
import { divertSignals } from "../stop-signal.ts";
import { flushed, printToStderr } from "../terminal.ts";
import { whileHeld } from "./reservations.ts";

/** What a shell gives for a command that it cannot run. */
const NOT_FOUND = 127;
const KILL_AFTER_MS = 10_000;

/**
 * Runs a program that can use the reservation, and resolves with its exit code. One that loses its device is stopped:
 * whatever it went on to report would not be about the board.
 */
export async function runWhileHeld(
  reservation: Reservation,
  [program, ...args]: string[],
  variables: NodeJS.ProcessEnv,
  flags: RemoteFlags,
  signal: AbortSignal,
): Promise<number> {
  const onNotice = (message: string): void => printToStderr(`muster: ${message}`);
  // A profile is given by its path, which must outlast a change of folder, or in full.
  const profile = flags.profile ?? localProfilePath(flags.dataDir);
  const env = {
    ...process.env,
    MUSTER_PROFILE: existsSync(profile) ? resolve(profile) : profile,
    MUSTER_RESERVATION: reservation.id,
    MUSTER_COMMAND: musterCommand(),
    ...variables,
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
