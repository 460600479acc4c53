import { setTimeout as sleep } from "node:timers/promises";
import { addressToBind } from "../../client/console/local-access.ts";
import type { Controller } from "../../client/index.ts";
import { MusterError } from "../../schemas/errors.ts";
import { unlessAborted } from "../../system/async.ts";
import { ignoring, isAbortOf } from "../../system/bugs.ts";
import { checkFlag, UsageProblem } from "../exit-codes.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { reservationFor } from "../remote/targets.ts";
import { stopSignal } from "../stop-signal.ts";
import { print, printJson, printToStderr } from "../terminal.ts";
import { isTaskId, runForExitCode } from "./reservations.ts";

interface ForwardFlags extends RemoteFlags {
  reservation?: string;
  as?: string;
  port: number;
  bind?: string;
  share?: boolean;
}

const POLL_MS = 500;

/** Waits for the task to start. Rejects if it is another key's, or has ended. */
async function waitUntilRunning(controller: Controller, task_id: string, signal: AbortSignal): Promise<void> {
  for (let reported = false; !signal.aborted; reported = true) {
    try {
      await unlessAborted(controller.request("streams/locate", { task_id }, { retryMs: Infinity, signal }), signal);
      return;
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof MusterError && error.code === "conflict")) throw error;
      if (!reported) printToStderr(`muster: ${error.message}`);
      await sleep(POLL_MS);
    }
  }
}

/** Rejects, with the names that there are, unless the reservation's device has this service. */
export async function requireService(controller: Controller, task_id: string, name: string): Promise<void> {
  const { device_id, summary } = await controller.request("reservations/get", { task_id });
  if (!device_id) throw new MusterError("conflict", summary);
  const { name: device, services = [] } = await controller.request("devices/get", { device_id });
  if (services.includes(name)) return;
  const advice = services.length > 0 ? `It has: ${services.join(", ")}.` : "Add `services` to it in its host's config.";
  throw new MusterError("not_found", `${device} has no service ${name}. ${advice}`);
}

export async function forward(reference: string | undefined, flags: ForwardFlags): Promise<void> {
  const signal = stopSignal();
  const service = reference === undefined || isTaskId(reference) ? undefined : reference;
  const target = service === undefined ? (reference ?? flags.reservation) : flags.reservation;
  if (!target && service)
    throw new UsageProblem(`To reach the service ${service}, give --reservation or set MUSTER_RESERVATION.`);
  if (!target) throw new UsageProblem("Name a running task or a reservation, or set MUSTER_RESERVATION.");
  const { bind: host, port, share } = flags;
  if (host !== undefined) await checkFlag("--bind", () => addressToBind(host, share));
  return runForExitCode(flags, signal, async (controller) => {
    const taskId = await reservationFor(controller, target, flags.as);
    await waitUntilRunning(controller, taskId, signal);
    signal.throwIfAborted();
    if (service !== undefined) await requireService(controller, taskId, service);
    const onNotice = (message: string): void => printToStderr(`muster: ${message}`);
    const local = await controller.forward(taskId, { host, port, share, onNotice, service });
    try {
      if (flags.json) printJson({ url: local.url, port: local.port });
      else print(local.url.replace("tcp://", ""));
      printToStderr(`muster: Forwarding to ${service ? `${service} in ` : ""}${taskId} until it ends, or Ctrl-C.`);
      while (await sleep(4 * POLL_MS, true, { signal }).catch(ignoring(isAbortOf(signal))))
        await waitUntilRunning(controller, taskId, signal);
      return 0;
    } finally {
      local.close();
    }
  });
}
