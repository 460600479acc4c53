import type { VNode } from "preact";
import type { Device } from "../../schemas/entities/fleet.ts";
import type { Inspection } from "../../schemas/entities/monitoring.ts";
import { ConsolePanel } from "../console/panel.tsx";
import { call } from "../data/api.ts";
import { href } from "../data/router.ts";
import { hasRole, self } from "../data/session.ts";
import { RunTaskButton } from "../dialogs/run-task.tsx";
import { BlockedBadge, DeviceUse } from "../entity/device-use.tsx";
import { type EventButton, EventButtons } from "../entity/event-buttons.tsx";
import { HardwarePanel } from "../entity/hardware.tsx";
import { LabelsPanel } from "../entity/labels.tsx";
import { EntityPage, outOfService, type Verdict, verdictOf } from "../entity/page.tsx";
import { PowerPanel } from "../entity/power.tsx";
import { RecentRunsPanel } from "../entity/runs.tsx";
import { Field } from "../ui/dialog.tsx";
import { formatDuration } from "../ui/format.ts";
import { Facts, Panel } from "../ui/layout.tsx";
import { Badge, Presence } from "../ui/states.tsx";
import { Ago, Ref } from "../ui/text.tsx";

function buttonsFor({ device_id, holder }: Device): Record<string, EventButton> {
  const admin = hasRole("admin");
  return {
    quarantine: {
      run: (form) => call("devices/quarantine", { device_id, reason: String(form?.get("reason")).trim() || undefined }),
      done: "The device is quarantined.",
      allowed: holder?.key_id !== undefined && holder.key_id === self.value?.key_id,
      question: (
        <>
          <p>It gets no work but recovery actions, until an admin releases it.</p>
          <Field label="Reason" hint={`${admin ? "Optional. " : ""}Whoever waits for this device sees it.`}>
            <input name="reason" maxLength={512} required={!admin} />
          </Field>
        </>
      ),
    },
    release: { run: () => call("devices/release", { device_id }), done: "The device is released." },
    restore: { run: () => call("devices/restore", { device_id }), done: "The device is restored." },
    retire: {
      run: () => call("devices/retire", { device_id }),
      done: "The device is retired.",
      look: "danger",
      question: (
        <p>It leaves the fleet, and any reservation of it ends. Its records are kept, and it can be restored.</p>
      ),
    },
  };
}

function deviceVerdict(inspection: Inspection, { state, holder, blocked }: Device): Verdict {
  const verdict = verdictOf(inspection, "It is attached and free, and can take a task.");
  if (state === "retired") return outOfService(verdict);
  const usual = verdict.findings.filter((finding) => holder && finding.startsWith("It is held by")).length;
  const onlyInUse = verdict.findings.length === usual + Number(blocked?.reason === "health_check");
  return onlyInUse ? { ...verdict, tone: "busy", title: "In use" } : verdict;
}

export function DevicePage({ inspection }: { inspection: Inspection }): VNode {
  const device = inspection.device as Device;
  const { device_id, name, state, online, driver, actions, recovery_actions } = device;
  const host = <Ref id={device.host_id} names={inspection.names} />;
  return (
    <EntityPage
      inspection={inspection}
      name={name}
      badges={
        <>
          <Presence online={online} />
          <Badge state={state} />
          {device.fault && <Badge state="fault" tone="bad" />}
          <BlockedBadge device={device} />
          <DeviceUse device={device} />
          <span>on {host}</span>
        </>
      }
      actions={
        <>
          {state !== "retired" && actions.length > 0 && <RunTaskButton device={device} primary />}
          <EventButtons name={name} inspection={inspection} buttons={buttonsFor(device)} />
        </>
      }
      wide={state !== "retired" && actions.includes("reserve") && <ConsolePanel key={device_id} device={device} />}
      verdict={deviceVerdict(inspection, device)}
    >
      <PowerPanel device={device} />
      <RecentRunsPanel deviceId={device_id} />
      <Panel title="Details" aside={<a href={href("tasks", { device: device_id })}>Its tasks</a>}>
        <Facts
          facts={{
            Driver: driver.type,
            Reference: <bdi class="mono">{device.local_ref}</bdi>,
            Actions: actions.join(", ") || "None",
            Recovery: recovery_actions.join(", "),
            "Longest reservation": device.reservation_limit_ms && formatDuration(device.reservation_limit_ms),
            Enrolled: <Ago time={device.created_at} />,
          }}
        />
      </Panel>
      <LabelsPanel
        labels={device.labels}
        removable={device.removable_labels}
        section="devices"
        change={(change) => call("devices/label", { device_id, ...change })}
      />
      <HardwarePanel device={device} />
    </EntityPage>
  );
}
