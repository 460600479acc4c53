import { onAbort, unlessAborted } from "../system/async.ts";
import { CANCELLED_EXIT_CODE, Interrupted } from "./exit-codes.ts";

const SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;
/** Under npm, one Ctrl-C arrives both from the terminal and from npm. */
const SAME_SIGNAL_MS = 250;
/** Enough for a host to stop an action that ignores SIGTERM. */
const GRACE_MS = 10_000;
/** How long a command that has finished may be kept alive by a socket, or after a signal by unread output. */
const LINGER_MS = 1500;

/** `repeated` means that the sender has asked before, and does not want to wait any longer. */
type SignalHandler = (name: NodeJS.Signals, repeated: boolean) => void;

const stop = new AbortController();
let handle: SignalHandler = stopOrLeave;
let first: NodeJS.Signals | undefined;
let listening = false;
let recent = false;

/** Aborts at the first signal, once `stopSignal` has been called. Until then, a signal ends the process. */
export const stopping: AbortSignal = stop.signal;

function stopListening(): void {
  for (const name of SIGNALS) process.off(name, onSignal);
}

/** `process.exit` would wait for a thread that is stuck, in a write to a stalled terminal or in a DNS lookup. */
function leaveAtOnce(name: NodeJS.Signals): void {
  stopListening();
  process.kill(process.pid, name);
  // The first process of a container ignores a signal that it has no handler for.
  process.exit(CANCELLED_EXIT_CODE);
}

function stopOrLeave(name: NodeJS.Signals, repeated: boolean): void {
  if (repeated) leaveAtOnce(name);
  else stop.abort();
}

function onSignal(name: NodeJS.Signals): void {
  if (recent) return;
  recent = true;
  // Signals that arrived while the event loop was busy are handled after timers, and before immediates.
  setTimeout(() => setImmediate(() => (recent = false)), SAME_SIGNAL_MS).unref();
  // A terminal that closes can send SIGHUP more than once.
  const repeated = first !== undefined && name !== "SIGHUP";
  first ??= name;
  handle(name, repeated);
}

/** Aborts at the first SIGINT, SIGTERM or SIGHUP, so that the command can free what it holds. A second ends it at once. */
export function stopSignal(): AbortSignal {
  if (!listening) {
    for (const name of SIGNALS) process.on(name, onSignal);
    process.on("exit", stopListening);
  }
  listening = true;
  return stopping;
}

/** Rejects with the message if the work goes on for long after a signal, as when a host or a database is silent. */
export function withGrace<T>(work: Promise<T>, message: string): Promise<T> {
  const overdue = new AbortController();
  onAbort(stopping, () => setTimeout(() => overdue.abort(new Interrupted(message)), GRACE_MS).unref());
  return unlessAborted(work, overdue.signal);
}

/** Signals go to the handler until the work has ended. If there was one, this command then stops too. */
export async function divertSignals<T>(handler: SignalHandler, work: Promise<T>): Promise<T> {
  handle = handler;
  try {
    return await work;
  } finally {
    handle = stopOrLeave;
    if (first) stop.abort();
  }
}

/** For when the command has finished. The process ends once its output is written, or without that after a signal. */
export function exitSoon(): void {
  setInterval(() => {
    if ([process.stdout, process.stderr].every((stream) => stream.errored || stream.writableLength === 0))
      process.exit();
    if (first) leaveAtOnce(first);
  }, LINGER_MS).unref();
}
