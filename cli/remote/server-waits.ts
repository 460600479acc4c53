import type { Controller } from "../../client/index.ts";
import { ignoring, isProblem } from "../../system/bugs.ts";
import { SLOW_MS } from "../../system/slow-waits.ts";
import { stopping } from "../stop-signal.ts";
import { printToStderr } from "../terminal.ts";

const CHECK_MS = 500;
/** After a signal, a silent server is given up after this long, which is enough to replace a dead connection. */
const STOP_MS = 8000;

/**
 * Watches every request of a command, also those that the library makes for it. It says when the server is not
 * answering, and after a signal it then closes the controller, which ends every wait. Returns the way to stop watching.
 */
export function watchServerWaits(controller: Controller): () => void {
  const request = controller.request.bind(controller);
  let [ordinary, longPolls] = [0, 0];
  /** For how long ordinary requests have been waiting, with no answer to any. It does not grow while suspended. */
  let silentMs = 0;
  let idleMs = 0;
  let stoppingMs = 0;
  let reported = false;

  function onAnswer(): void {
    if (reported) printToStderr("muster: The server has answered.");
    [silentMs, idleMs, reported] = [0, 0, false];
  }

  controller.request = async (operation, fields, options) => {
    const isLongPoll = Boolean((fields as { wait_ms?: number }).wait_ms);
    if (isLongPoll) longPolls++;
    else ordinary++;
    try {
      const result = await request(operation, fields, options);
      onAnswer();
      return result;
    } finally {
      if (isLongPoll) longPolls--;
      else if (--ordinary === 0) silentMs = 0;
    }
  };

  const timer = setInterval(() => {
    if (ordinary > 0) silentMs += CHECK_MS;
    else if (longPolls > 0) idleMs += CHECK_MS;
    if (stopping.aborted) stoppingMs += CHECK_MS;
    // A long poll that has no answer yet says nothing about the server, so ask for something that it answers at once.
    if (idleMs >= SLOW_MS) {
      idleMs = 0;
      controller
        .request("server/info", {}, { retryMs: Infinity, signal: controller.closing })
        .catch(ignoring(isProblem));
    }
    if (silentMs > SLOW_MS && !reported) {
      printToStderr(`muster: Waiting for an answer from the server at ${controller.url}.`);
      reported = true;
    }
    if (Math.min(silentMs, stoppingMs) >= STOP_MS && !controller.closing.aborted) {
      printToStderr("muster: Leaving without the server's answer. What this command holds ends with its lease.");
      void controller.close();
    }
  }, CHECK_MS).unref();
  return () => clearInterval(timer);
}
