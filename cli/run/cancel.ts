import { onAbort, unlessAborted } from "../../system/async.ts";
import { Interrupted } from "../exit-codes.ts";
import { stopSignal } from "../stop-signal.ts";
import { printToStderr } from "../terminal.ts";

/** Enough for a host to stop an action that ignores SIGTERM. Once a cancellation is stored, it needs no client. */
const CANCEL_MS = 10_000;

/** The first signal cancels, and the command waits a while for the device to be free. */
export function cancelSignal(): AbortSignal {
  const signal = stopSignal();
  onAbort(signal, () => printToStderr("muster: Cancelling. Press Ctrl-C again to leave without waiting."));
  return signal;
}

/** Stops waiting for work that goes on for long after the signal, as when a host is silent or a terminal has stalled. */
export function unlessCancelledLongAgo<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  const overdue = new AbortController();
  const advice = "`muster tasks list` shows what is still stopping, and `muster tasks download` gets any files.";
  onAbort(signal, () =>
    setTimeout(() => overdue.abort(new Interrupted(`Not waiting any longer. ${advice}`)), CANCEL_MS).unref(),
  );
  return unlessAborted(work, overdue.signal);
}
