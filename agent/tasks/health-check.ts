import { messageOf } from "../../schemas/errors.ts";
import type { ActionContext } from "../actions/action-context.ts";
import { runHook } from "../actions/run-command.ts";
import type { Hook } from "../config/device-actions.ts";
import { printableText } from "../discovery/usb-device.ts";
import type { WorkContext } from "./work-context.ts";

const MESSAGE_LENGTH = 512;

/** Resolves with the fault, if the check fails. Rejects if the signal aborts first. */
export async function runHealthCheck(
  context: ActionContext,
  hook: Hook,
  signal: AbortSignal,
): Promise<string | undefined> {
  const closeSandbox = (): Promise<void> => context.sandboxes.close(context.workspace);
  try {
    // Ends the background processes of `before`, so that the check sees the device as the next task will.
    await closeSandbox();
    context.sandboxes.requireNoSurvivors(context.deviceId);
    await runHook(context, hook, { signal }).finally(closeSandbox);
    return undefined;
  } catch (error) {
    signal.throwIfAborted();
    return printableText(messageOf(error), MESSAGE_LENGTH);
  }
}

/** Retries through any outage. It never rejects: the next check reports again. */
export async function reportHealth(work: WorkContext, deviceId: string, fault: string | undefined): Promise<void> {
  await work.serverLink
    .request("devices/health", { device_id: deviceId, healthy: !fault, message: fault }, work.exiting)
    .catch((error: unknown) => work.log.debug(`The health of ${deviceId} was not reported. ${messageOf(error)}`));
}
