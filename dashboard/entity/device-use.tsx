import type { VNode } from "preact";
import type { Device, DeviceBlocker } from "../../schemas/entities/fleet.ts";
import { SWITCHED_OFF } from "../../schemas/entities/power.ts";
import { pageOf } from "../data/router.ts";
import { formatTime } from "../ui/format.ts";
import { Badge, type Tone } from "../ui/states.tsx";

const BLOCKERS: Record<DeviceBlocker["reason"], { state: string; tone: Tone }> = {
  removed: { state: "not in config", tone: "warn" },
  host_pending: { state: "host pending", tone: "warn" },
  host_draining: { state: "host draining", tone: "busy" },
  host_revoked: { state: "host revoked", tone: "quiet" },
  host_problem: { state: "host takes no work", tone: "bad" },
  health_check: { state: "health check", tone: "busy" },
  host_fault: { state: "paused", tone: "warn" },
};

/** What stands between a device and useful work, besides its state and presence. */
export function BlockedBadge({
  device: { blocked, labels },
}: {
  device: Pick<Device, "blocked" | "labels">;
}): VNode | null {
  if (blocked) return <Badge {...BLOCKERS[blocked.reason]} title={blocked.message} />;
  return labels[SWITCHED_OFF] ? <Badge state="switched off" tone="warn" /> : null;
}

/** Who has a device now. Nothing for one that is free. */
export function DeviceUse({ device: { holder } }: { device: Pick<Device, "holder"> }): VNode | null {
  if (!holder) return null;
  const { reserved, task_id, action, name, until, role } = holder;
  if (!task_id) return <Badge state={reserved ? "reserved" : "in use"} tone="busy" />;
  return (
    <a class="badge busy" href={pageOf(task_id)} title={until && `Until ${formatTime(until)}`}>
      {reserved ? "Reserved by" : `Running ${action} for`}&nbsp;<bdi>{name}</bdi>
      {role && <>&nbsp;as {role}</>}
    </a>
  );
}
