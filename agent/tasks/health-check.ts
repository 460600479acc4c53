import { messageOf } from "../../schemas/errors.ts";
import type { ActionContext } from "../actions/action-context.ts";
import { runHook } from "../actions/run-command.ts";
import type { Hook } from "../config/device-actions.ts";
import { printableText } from "../discovery/usb-device.ts";
import type { WorkContext } from "./work-context.ts";

const MESSAGE_LENGTH = 512;

/**
 * Resolves with the fault, if the check fails. Rejects if the agent stops first, and with a HostFault if the host kept
 * the check from telling anything.
 */
export async function runHealthCheck(
  work: WorkContext,
  context: ActionContext,
  hook: Hook,
): Promise<string | undefined> {
  const { stopping: signal, hostFaults, log } = work;
  const { deviceId } = context;
  let fault: string | undefined;
  const closeSandbox = (): Promise<void> => context.sandboxes.close(context.workspace);
  try {
    // Ends the background processes of `before`, so that the check sees the device as the next task will.
    await closeSandbox();
    context.sandboxes.requireNoSurvivors(deviceId);
    await context.device.delayFor("health_check", runHook(context, hook, { signal })).finally(closeSandbox);
  } catch (error) {
    signal.throwIfAborted();
    const hostFault = await hostFaults.explain(error);
    if (hostFault) {
      const effect = `The health of ${deviceId} could not be checked.`;
      log.warn(`${effect} ${hostFault.message}`);
      hostFaults.note("health", deviceId, `${effect} ${hostFault.summary}`);
      throw hostFault;
    }
    fault = printableText(messageOf(error), MESSAGE_LENGTH);
  }
  hostFaults.note("health", deviceId, undefined);
  return fault;
}

/** Retries through any outage. It never rejects: the next check reports again. */
export async function reportHealth(work: WorkContext, deviceId: string, fault: string | undefined): Promise<void> {
  await work.serverLink
    .request("devices/health", { device_id: deviceId, healthy: !fault, message: fault }, work.exiting)
    .catch((error: unknown) => work.log.debug(`The health of ${deviceId} was not reported. ${messageOf(error)}`));
}
