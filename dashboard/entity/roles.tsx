import type { VNode } from "preact";
import type { Task } from "../../schemas/entities/task.ts";
import { call } from "../data/api.ts";
import { useLive } from "../data/live.ts";
import { href } from "../data/router.ts";
import { Panel } from "../ui/layout.tsx";
import { Ref } from "../ui/text.tsx";

function Roles({ groupId, member }: { groupId: string; member: boolean }): VNode {
  const { value } = useLive(
    () => Promise.all([call("tasks/get", { task_id: groupId }), call("reservations/get", { task_id: groupId })]),
    groupId,
  );
  const [group, reservation] = value ?? [];
  const rows = group?.roles?.map(({ name, selector, device_id: asked }, index) => {
    const { device_id, device_name, task_id } = reservation?.members?.[index] ?? {};
    const device = device_id ?? asked;
    return (
      <li key={name}>
        <strong>{name}</strong>
        {device && <Ref id={device} names={device_name ? { [device]: device_name } : {}} />}
        {!device && (
          <a class="mono" href={href("devices", { selector: selector ?? "" })}>
            <bdi>{selector || "any device"}</bdi>
          </a>
        )}
        {task_id ? <Ref id={task_id} names={{ [task_id]: "Its reservation" }} /> : <span class="faint">Not held</span>}
      </li>
    );
  });
  return (
    <Panel title="Roles" aside={member && <Ref id={groupId} names={{ [groupId]: "The whole reservation" }} />}>
      <ul class="items">{rows}</ul>
    </Panel>
  );
}

/** For a reservation of several devices, or one of its members: each role, with its device or what it asks for. */
export function RolesPanel({ task: { task_id, roles, group } }: { task: Task }): VNode | null {
  const groupId = roles ? task_id : group;
  return groupId ? <Roles groupId={groupId} member={!roles} /> : null;
}
