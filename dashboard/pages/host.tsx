import type { VNode } from "preact";
import type { Host } from "../../schemas/entities/fleet.ts";
import type { Inspection } from "../../schemas/entities/monitoring.ts";
import { call } from "../data/api.ts";
import { useLive } from "../data/live.ts";
import { href, pageOf } from "../data/router.ts";
import { BlockedBadge, DeviceUse } from "../entity/device-use.tsx";
import { type EventButton, EventButtons } from "../entity/event-buttons.tsx";
import { LabelsPanel } from "../entity/labels.tsx";
import { EntityPage, outOfService, verdictOf } from "../entity/page.tsx";
import { Facts, Panel } from "../ui/layout.tsx";
import { Badge, Presence } from "../ui/states.tsx";
import { Ago } from "../ui/text.tsx";

const DEVICES_SHOWN = 12;

function identityOf({ address, hostname, hardware_serial }: Host): Record<string, string | null> {
  return { Address: address, Hostname: hostname, Serial: hardware_serial };
}

function buttonsFor(host: Host): Record<string, EventButton> {
  const { host_id } = host;
  return {
    approve: {
      run: () => call("hosts/approve", { host_id }),
      done: "The host is approved.",
      look: "primary",
      question: (
        <>
          <p>It will get tasks and their files. Any machine can claim any name, so check that this one is yours.</p>
          <Facts facts={identityOf(host)} />
        </>
      ),
    },
    drain: { run: () => call("hosts/drain", { host_id }), done: "The host gets no new work." },
    resume: { run: () => call("hosts/resume", { host_id }), done: "The host gets work again." },
    revoke: {
      run: () => call("hosts/revoke", { host_id }),
      done: "The host is revoked.",
      look: "danger",
      question: <p>It is cut off at once, and this cannot be undone. To pause its work instead, drain it.</p>,
    },
  };
}

function HostDevices({ host_id }: { host_id: string }): VNode {
  const { value } = useLive(() => call("devices/list", { host_id, limit: DEVICES_SHOWN, order: "name" }), host_id);
  const devices = value?.items;
  return (
    <Panel
      title="Devices"
      aside={<a href={href("devices", { host: host_id })}>{value?.cursor ? "See more" : "List"}</a>}
    >
      <ul class="items">
        {devices?.map((device) => (
          <li key={device.device_id}>
            <a href={pageOf(device.device_id)}>
              <bdi>{device.name}</bdi>
            </a>
            {device.state !== "enrolled" && <Badge state={device.state} />}
            {device.fault && <Badge state="fault" tone="bad" title={device.fault} />}
            <BlockedBadge device={device} />
            <DeviceUse device={device} />
            <Presence online={device.online} />
          </li>
        ))}
        {devices?.length === 0 && <li class="faint">None yet. Plug one in, and it appears here.</li>}
      </ul>
    </Panel>
  );
}

export function HostPage({ inspection }: { inspection: Inspection }): VNode {
  const host = inspection.host as Host;
  const { host_id, name, state, online, last_seen_at } = host;
  const verdict = verdictOf(inspection, "It is online, and its devices can be given work.");
  const revoked = state === "revoked";
  return (
    <EntityPage
      inspection={inspection}
      name={name}
      badges={
        <>
          <Presence online={online} />
          <Badge state={state} />
          {host.conflict && <Badge state="identity conflict" tone="bad" />}
          {host.problems.map(({ kind }) =>
            kind === "upgrade" ? (
              <Badge key={kind} state="upgrading" tone="busy" />
            ) : (
              <Badge key={kind} state={`${kind} error`} tone="bad" />
            ),
          )}
        </>
      }
      actions={<EventButtons name={name} inspection={inspection} buttons={buttonsFor(host)} />}
      verdict={revoked ? outOfService(verdict) : verdict}
    >
      <HostDevices host_id={host_id} />
      <Panel title="Details" aside={<a href={href("tasks", { host: host_id })}>Its tasks</a>}>
        <Facts
          facts={{
            ...identityOf(host),
            "Last seen": last_seen_at ? <Ago time={last_seen_at} /> : "Never",
            Joined: <Ago time={host.created_at} />,
            Agent: host.agent_version,
            "Upgrading to": host.upgrade.requested,
            Secret: host.rotation_requested && "Will be replaced",
          }}
        />
      </Panel>
      <LabelsPanel
        labels={host.labels}
        removable={host.removable_labels}
        section="hosts"
        change={revoked ? undefined : (change) => call("hosts/label", { host_id, ...change })}
      />
    </EntityPage>
  );
}
