import { POWER, POWER_START_WITHIN_MS, type PowerCommand, type PowerState } from "../../schemas/entities/power.ts";
import { failureCauses } from "../../schemas/entities/work-constants.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { FileApi } from "../files/task-files.ts";
import { type RunOptions, runJob } from "./run.ts";

/** A reservation of the caller's, or a device that nobody has reserved. */
export type PowerTarget = { reservation: string } | { device_id: string };

async function requireFree(controller: FileApi, device_id: string): Promise<void> {
  const [{ name, actions }, { items }] = await Promise.all([
    controller.request("devices/get", { device_id }),
    controller.request("reservations/list", { device_id }),
  ]);
  if (!actions.includes(POWER))
    throw new MusterError("not_found", `${name} has no power control. Give it \`power\` in its host's config.`);
  const held = items.find(({ state }) => state === "held");
  if (!held) return;
  throw new MusterError("conflict", `${held.summary} Only its holder can switch it, by naming ${held.task_id}.`);
}

/** Resolves with the state afterwards. Rejects with a MusterError unless the command was carried out. */
export async function switchPower(
  controller: FileApi,
  target: PowerTarget,
  command: PowerCommand,
  options: RunOptions = {},
): Promise<PowerState> {
  if ("device_id" in target) await requireFree(controller, target.device_id);
  const start_within_ms = "device_id" in target ? POWER_START_WITHIN_MS : undefined;
  let waiting = "";
  const onWaiting: RunOptions["onWaiting"] = (reason) => {
    waiting = reason.message;
    options.onWaiting?.(reason);
  };
  const job = { ...target, action: POWER, params: { do: command }, start_within_ms, require_match: true };
  const { state, cause, attempts } = await runJob(controller, job, { ...options, onWaiting });
  const last = attempts.at(-1);
  if (state === "succeeded") return (last?.output as { state?: PowerState } | undefined)?.state ?? "unknown";
  options.signal?.throwIfAborted();
  const why = cause ? failureCauses[cause] : "The command was cancelled.";
  throw new MusterError("conflict", last?.message ?? `${why} ${last ? "" : waiting}`.trim());
}
