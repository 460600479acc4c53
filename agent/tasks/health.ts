import { messageOf } from "../../schemas/errors.ts";
import { type ActionContext, runHook } from "../actions/action-context.ts";
import type { Hook } from "../config/actions-of-device.ts";
import { printableText } from "../discovery/usb-device.ts";
import type { WorkContext } from "./work-context.ts";

const MESSAGE_LENGTH = 512;

/** Resolves with why the device is unwell, if it is. Rejects if the agent stops first. */
export async function examine(
  bench: ActionContext,
  hook: Hook,
  { stopping: signal }: WorkContext,
): Promise<string | undefined> {
  const closeSandbox = (): Promise<void> => bench.sandboxes.close(bench.workspace);
  try {
    // The check sees the device as the next task will: with the helpers of `before` gone.
    await closeSandbox();
    bench.sandboxes.requireNoSurvivors(bench.env.MUSTER_DEVICE_ID as string);
    await runHook(bench, hook, { signal }).finally(closeSandbox);
    return undefined;
  } catch (error) {
    signal.throwIfAborted();
    return printableText(messageOf(error), MESSAGE_LENGTH);
  }
}

/** Waits out any outage. It never rejects: the next check reports again. */
export async function reportHealth(site: WorkContext, deviceId: string, fault: string | undefined): Promise<void> {
  await site.uplink
    .request("devices/health", { device_id: deviceId, healthy: !fault, message: fault }, site.leaving)
    .catch((error: unknown) => site.log.debug(`The health of ${deviceId} was not reported. ${messageOf(error)}`));
}
