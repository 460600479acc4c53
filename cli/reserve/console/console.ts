import { once } from "node:events";
import { PassThrough, type Readable } from "node:stream";
import { addressToBind } from "../../../client/console/local-access.ts";
import { parseServeUrl } from "../../../client/console/local-port.ts";
import { linePattern } from "../../../client/console/pattern.ts";
import type { Notice, Reservation, SerialConsole } from "../../../client/index.ts";
import { withoutStaleQueries } from "../../../schemas/protocol/replayed-terminal-queries.ts";
import { unlessAborted } from "../../../system/async.ts";
import { ignoring, isAbortOf } from "../../../system/bugs.ts";
import { CANCELLED_EXIT_CODE, checkFlag, UsageProblem } from "../../exit-codes.ts";
import { stopSignal } from "../../stop-signal.ts";
import { escapeControls, flushed, print, waitingFor } from "../../terminal.ts";
import { findOrReserve, type QueueFlags, releaseOrWarn, runForExitCode } from "../reservations.ts";
import { Keyboard } from "./keyboard.ts";
import { LogFile } from "./log-file.ts";

interface ConsoleFlags extends QueueFlags {
  reservation?: string;
  as?: string;
  baud?: number;
  replay: boolean;
  log?: string;
  until?: string;
  serve?: string;
}

interface ConsoleRun {
  reservation: Reservation;
  flags: ConsoleFlags;
  log: LogFile | undefined;
  until: RegExp | undefined;
  signal: AbortSignal;
}

/** Connects the console to standard input and output. A pipe's bytes pass as they are; only a terminal has the menu. */
function attachStreams(
  serial: SerialConsole,
  output: Readable,
  say: (text: string) => void,
  quit: () => void,
): () => void {
  const { stdin, stdout, stderr } = process;
  output.pipe(stdout, { end: false });
  serial.resume();
  output.on("drain", () => serial.resume());
  stdout.once("error", quit);
  let detached = false;
  // Changing a terminal's mode blocks for as long as a write to it does.
  const setRawMode = (): Promise<unknown> =>
    flushed([stdout, stderr].filter(({ isTTY }) => isTTY)).then(() => stdin.setRawMode(!detached));
  if (stdin.isTTY) {
    const keyboard = new Keyboard(serial, { say, quit, echo: (text) => stderr.write(text) });
    void setRawMode().then(() => {
      if (detached) return;
      stdin.on("data", (keys: Buffer) => keyboard.press(keys));
      say("Ctrl-] opens the menu, and Ctrl-] q leaves.");
    });
    stdin.on("error", quit);
  } else stdin.pipe(serial, { end: false });
  return () => {
    detached = true;
    void (stdin.isTTY ? setRawMode() : Promise.resolve()).then(() => stdin.destroy());
  };
}

/** Resolves with the exit code when the user leaves, and rejects if the console ends by itself. */
async function runConsole({ reservation, flags, log, until, signal }: ConsoleRun): Promise<number> {
  const exited = new AbortController();
  // Output that waits here for a slow reader is still printed after the console has closed.
  const screen = flags.serve ? undefined : new PassThrough();
  const filter = process.stdout.isTTY ? withoutStaleQueries() : (data: Buffer): Buffer => data;
  let attached: SerialConsole | undefined;
  let midLine = false;
  let portState = "open";
  function record(write: (file: LogFile) => void): void {
    try {
      if (log && !exited.signal.aborted) write(log);
    } catch (error) {
      exited.abort(error);
    }
  }
  function say(text: string): void {
    // On the same terminal, a remark keeps its place in the output.
    const target = attached && screen && Object.is(process.stdout, process.stderr) ? screen : process.stderr;
    target.write(`${midLine && process.stdout.isTTY ? "\n" : ""}muster: ${escapeControls(text)}\n`);
    midLine = false;
  }
  function onNotice(notice: Notice): void {
    const unchanged = notice.type === "port" && notice.state === "open" && portState === "open";
    if (notice.type === "port") portState = notice.state;
    if (unchanged) return;
    say(notice.message);
    record((file) => file.remark(escapeControls(notice.message)));
  }
  function onOutput(data: Buffer, at: Date, replayed: boolean): void {
    if (screen?.write(filter(data, replayed)) === false) attached?.pause();
    midLine = data.at(-1) !== 0x0a;
    record((file) => file.write(data, at));
  }

  const opening = reservation.console({ port: flags.uart, replay: flags.replay, onNotice, onOutput });
  const serial = await unlessAborted(opening, signal);
  if (flags.baud)
    await unlessAborted(waitingFor("the host to set the baud rate", serial.configure({ baud: flags.baud })), signal);
  const quit = (): void => exited.abort(null);
  let detach = (): void => {};
  try {
    say(`Connected to ${reservation.info.device_name}, in ${reservation.id}.`);
    if (until) say(`Waiting for output that matches ${flags.until}`);
    if (flags.serve) {
      serial.resume();
      print((await reservation.serve(flags.serve, { port: flags.uart, share: flags.share, onNotice: say })).url);
    } else {
      attached = serial;
      detach = attachStreams(serial, screen as PassThrough, say, quit);
    }
    let matched = false;
    const found = (): void => {
      matched = true;
      setImmediate(quit);
    };
    if (until) serial.expect(until, { timeoutMs: Infinity }).then(found, (error: unknown) => exited.abort(error));
    const stopped = AbortSignal.any([exited.signal, signal]);
    if (!serial.destroyed) await once(serial, "close", { signal: stopped }).catch(ignoring(isAbortOf(stopped)));
    const failure = serial.errored ?? exited.signal.reason;
    if (failure) throw failure;
    // A script takes a success to mean that the pattern appeared, so leaving for any other reason is none.
    return until && !matched ? CANCELLED_EXIT_CODE : 0;
  } finally {
    quit();
    detach();
  }
}

export async function openConsole(target: string | undefined, flags: ConsoleFlags): Promise<void> {
  // A mistake in these should stop the command before the wait for a device, not after it.
  const { serve, log: logPath, until: pattern } = flags;
  if (serve !== undefined) await checkFlag("--serve", () => addressToBind(parseServeUrl(serve).host, flags.share));
  else if (flags.share) throw new UsageProblem("--share is about the port of --serve. Give both, or neither.");
  const until = pattern === undefined ? undefined : await checkFlag("--until", () => linePattern(pattern));
  const log = logPath === undefined ? undefined : await checkFlag("--log", () => new LogFile(logPath));
  const signal = stopSignal();
  await runForExitCode(flags, signal, async (controller) => {
    const { reservation, own } = await findOrReserve(controller, target, flags, signal);
    try {
      return await runConsole({ reservation, flags, log, until, signal });
    } finally {
      await (own ? releaseOrWarn(reservation) : reservation.detach());
    }
  }).finally(() => log?.close());
}
