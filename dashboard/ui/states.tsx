import type { VNode } from "preact";
import type { DeviceState, HostState } from "../../schemas/entities/fleet.ts";
import type { TaskState } from "../../schemas/entities/task.ts";
import { capitalize } from "./format.ts";

export type Tone = "good" | "busy" | "warn" | "bad" | "quiet";

/** Each kind's states, in the order in which they are listed. */
export const stateTones = {
  host: { active: "good", pending: "warn", draining: "busy", revoked: "quiet" } satisfies Record<HostState, Tone>,
  device: { enrolled: "good", quarantined: "warn", retired: "quiet" } satisfies Record<DeviceState, Tone>,
  task: {
    queued: "warn",
    offered: "busy",
    running: "busy",
    succeeded: "good",
    failed: "bad",
    cancelled: "quiet",
    lost: "bad",
  } satisfies Record<TaskState, Tone>,
};

const tones: Record<string, Tone> = { online: "good", ...stateTones.host, ...stateTones.device, ...stateTones.task };

export function toneOf(state: string): Tone {
  return tones[state] ?? "quiet";
}

export function Badge({ state, tone = toneOf(state), title }: { state: string; tone?: Tone; title?: string }): VNode {
  return (
    <span class={`badge ${tone}`} title={title}>
      {capitalize(state)}
    </span>
  );
}

export function Status({ state, tone = toneOf(state) }: { state: string; tone?: Tone }): VNode {
  return (
    <span class="status">
      <span class={`dot ${tone} ${state}`} />
      {capitalize(state)}
    </span>
  );
}

export function Presence({ online }: { online: boolean }): VNode {
  return <Status state={online ? "online" : "offline"} />;
}
