import type { VNode } from "preact";
import type { Device } from "../../schemas/entities/fleet.ts";
import { POWER, POWER_START_WITHIN_MS, type PowerCommand, SWITCHED_OFF } from "../../schemas/entities/power.ts";
import { MusterError } from "../../schemas/errors.ts";
import { call } from "../data/api.ts";
import { hasRole, self } from "../data/session.ts";
import { notify } from "../data/toasts.ts";
import { Action } from "../ui/action.tsx";
import { Panel } from "../ui/layout.tsx";

const POLL_MS = 300;
const BUTTONS: [PowerCommand, string][] = [
  ["on", "Power on"],
  ["off", "Power off"],
  ["cycle", "Power cycle"],
  ["status", "Read state"],
];

/** Runs the command in this key's reservation of the device, if it has one. */
async function switchPower({ device_id, name }: Device, command: PowerCommand): Promise<void> {
  const held = (await call("reservations/list", { device_id })).items.find(({ state }) => state === "held");
  if (held && held.holder.key_id !== self.value?.key_id)
    throw new MusterError("conflict", `${held.holder.name} holds ${name}, and only its holder can switch it.`);
  const target = held ? { reservation: held.task_id } : { device_id };
  const job = { ...target, action: POWER, params: { do: command }, start_within_ms: POWER_START_WITHIN_MS };
  let task = await call("tasks/submit", job);
  while (["queued", "offered", "running"].includes(task.state)) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    task = await call("tasks/get", { task_id: task.task_id });
  }
  const { output, message } = task.attempts.at(-1) ?? {};
  if (task.state !== "succeeded")
    throw new MusterError("conflict", message ?? `${name} was not switched. See the task ${task.task_id}.`);
  notify(`The power of ${name} is ${(output as { state?: string } | undefined)?.state ?? "unknown"}.`);
}

export function PowerPanel({ device }: { device: Device }): VNode | null {
  if (device.state === "retired" || !device.recovery_actions.includes(POWER)) return null;
  return (
    <Panel title="Power">
      {device.labels[SWITCHED_OFF] && <p class="console-holder">It has been switched off.</p>}
      {hasRole("runner") ? (
        <div class="console-buttons power-buttons">
          {BUTTONS.map(([command, text]) => (
            <Action key={command} run={() => switchPower(device, command)}>
              {text}
            </Action>
          ))}
        </div>
      ) : (
        <p class="console-holder">A runner or an admin can switch it.</p>
      )}
    </Panel>
  );
}
