import type { VNode } from "preact";
import type { Device, DeviceState, Host, HostState } from "../../schemas/entities/fleet.ts";
import { limits } from "../../schemas/limits.ts";
import { fleetTopic } from "../../schemas/protocol/topics.ts";
import { call } from "../data/api.ts";
import { type ListPage, type Query, useList } from "../data/list.ts";
import { pageOf } from "../data/router.ts";
import { self } from "../data/session.ts";
import { AddHostButton } from "../dialogs/add-host.tsx";
import { BlockedBadge, DeviceUse } from "../entity/device-use.tsx";
import { RunStrip } from "../entity/runs.tsx";
import { Choice, Filters, Scope } from "../ui/filters.tsx";
import { capitalize, formatNumber, plural } from "../ui/format.ts";
import { Empty, PageHeading } from "../ui/layout.tsx";
import { PagedList } from "../ui/list.tsx";
import { Badge, Presence, stateTones, toneOf } from "../ui/states.tsx";
import { type Column, RowTitle, Table } from "../ui/table.tsx";
import { Ago, LabelLine, type Names, Ref } from "../ui/text.tsx";

/** What can be wrong with each kind. The filter lists these after its states. */
const TROUBLES = { host: ["conflict", "problem"], device: ["fault"] } as const;
const PRESENCE = { online: "Online", offline: "Offline" };
const HOLDERS = { any: "Held", me: "Held by me", none: "Not held" };

/** The filters that hosts and devices share, as their operations take them. */
function filterFor<State, Trouble>({ selector, state, presence, host }: Query, troubles: readonly Trouble[]) {
  const trouble = troubles.find((each) => each === state);
  return {
    selector,
    state: trouble ? undefined : (state as State | undefined),
    trouble,
    online: presence ? presence === "online" : undefined,
    host_id: host,
    order: "name" as const,
    history: false,
  };
}

function countOf(noun: string, { matches, total = 0, query }: ListPage<unknown>): string {
  const filtered = Object.entries(query).some(([name, value]) => value && name !== "after");
  const found = matches === undefined ? `Over ${formatNumber(limits.pageItems)}` : formatNumber(matches);
  return filtered ? `${found} of ${plural(total, noun)}` : plural(total, noun);
}

function troublesOf(row: Host | Device): string[] {
  if ("conflict" in row)
    return [...(row.conflict ? ["conflict"] : []), ...(row.problems.length > 0 ? ["problem"] : [])];
  return row.fault ? ["fault"] : [];
}

function stateCell(row: Host | Device): VNode {
  const troubles = troublesOf(row);
  const usual = troubles.length === 0 && !("device_id" in row && (row.blocked || row.holder));
  return (
    <div class="label-line">
      {toneOf(row.state) !== "good" ? (
        <Badge state={row.state} />
      ) : (
        usual && <span class="usual">{capitalize(row.state)}</span>
      )}
      {troubles.map((trouble) => (
        <Badge key={trouble} state={trouble} tone="bad" />
      ))}
      {"device_id" in row && <BlockedBadge device={row} />}
    </div>
  );
}

const hostColumns: Column<Host>[] = [
  { title: "Host", cell: ({ host_id, name }) => <RowTitle href={pageOf(host_id)} name={name} detail={host_id} /> },
  { title: "State", width: "15%", cell: stateCell },
  { title: "Labels", width: "33%", minor: true, cell: ({ labels }) => <LabelLine labels={labels} section="hosts" /> },
  {
    title: "Address and serial",
    width: "16%",
    minor: true,
    cell: ({ address, hardware_serial }) => (
      <>
        <span class="mono">{address}</span>
        <div class="detail mono">{hardware_serial}</div>
      </>
    ),
  },
  {
    title: "Presence",
    width: "12%",
    cell: ({ online, last_seen_at }) => (
      <>
        <Presence online={online} />
        {!online && <div class="detail">{last_seen_at ? <Ago time={last_seen_at} /> : "never"}</div>}
      </>
    ),
  },
];

const deviceColumns = (names: Names | undefined): Column<Device>[] => [
  { title: "Device", cell: ({ device_id: id, name }) => <RowTitle href={pageOf(id)} name={name} detail={id} /> },
  { title: "Host", width: "12%", minor: true, cell: ({ host_id }) => <Ref id={host_id} names={names} /> },
  {
    title: "State and holder",
    width: "18%",
    cell: (device) => (
      <>
        {stateCell(device)}
        <DeviceUse device={device} />
      </>
    ),
  },
  { title: "Labels", width: "26%", minor: true, cell: ({ labels }) => <LabelLine labels={labels} section="devices" /> },
  { title: "Recent runs", width: "135px", minor: true, cell: ({ device_id }) => <RunStrip deviceId={device_id} /> },
  { title: "Presence", width: "10%", cell: ({ online }) => <Presence online={online} /> },
];

export function NoHosts(): VNode {
  const text = "A host is a machine with devices plugged into it. An admin adds one with a single command.";
  return (
    <Empty icon="host" title="No hosts yet" text={text}>
      <AddHostButton />
    </Empty>
  );
}

export function HostsPage(): VNode {
  const list = useList<Host>(
    (paging, query) =>
      call("hosts/list", { ...paging, ...filterFor<HostState, "conflict" | "problem">(query, TROUBLES.host) }),
    ({ host_id }) => fleetTopic("hosts", host_id),
  );
  return (
    <>
      <PageHeading title="Hosts" summary="The machines that your devices are plugged into.">
        <AddHostButton />
      </PageHeading>
      <PagedList
        list={list}
        filters={
          <Filters
            hint="Search by name, id, serial, address or label"
            states={[...Object.keys(stateTones.host), ...TROUBLES.host]}
          >
            <Choice name="presence" any="Any presence" choices={PRESENCE} />
          </Filters>
        }
        count={(page) => countOf("host", page)}
        scopes={<Scope name="host" />}
        table={({ items }) => <Table name="hosts" rows={items} columns={hostColumns} idOf={({ host_id }) => host_id} />}
        empty={<NoHosts />}
      />
    </>
  );
}

export function DevicesPage(): VNode {
  const list = useList<Device>(
    (paging, { holder, ...query }) =>
      call("devices/list", {
        ...paging,
        ...filterFor<DeviceState, "fault">(query, TROUBLES.device),
        held: holder ? holder !== "none" : undefined,
        holder: holder === "me" ? self.value?.key_id : undefined,
      }),
    ({ device_id }) => fleetTopic("devices", device_id),
  );
  const names = list.value?.names;
  const text = "Plug a USB or serial device into a host, and it appears here by itself.";
  return (
    <>
      <PageHeading title="Devices" summary="The boards, probes and adapters on every host." />
      <PagedList
        list={list}
        filters={
          <Filters
            hint="Search by name, serial, host or holder"
            states={[...Object.keys(stateTones.device), ...TROUBLES.device]}
          >
            <Choice name="presence" any="Any presence" choices={PRESENCE} />
            <Choice name="holder" any="Held or not" choices={HOLDERS} />
          </Filters>
        }
        count={(page) => countOf("device", page)}
        scopes={<Scope name="host" names={names} />}
        table={({ items }) => (
          <Table name="devices" rows={items} columns={deviceColumns(names)} idOf={({ device_id }) => device_id} />
        )}
        empty={<Empty icon="device" title="No devices yet" text={text} />}
      />
    </>
  );
}
