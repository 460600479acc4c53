import type { VNode } from "preact";
import { useEffect } from "preact/hooks";
import { selectorMatches } from "../../schemas/selector.ts";
import {
  type DeviceRow,
  deviceTable,
  type FleetTable,
  type HostRow,
  hostTable,
  type Indexed,
} from "../data/fleet-cache.ts";
import { pageOf, route } from "../data/router.ts";
import { AddHostButton } from "../dialogs/add-host.tsx";
import { Choice, Filters, isFiltered, NoMatch, readSelector, Scope, searchFor } from "../ui/filters.tsx";
import { capitalize, formatNumber, plural } from "../ui/format.ts";
import { Empty, Failure, Loading, PageHeading } from "../ui/layout.tsx";
import { Badge, Presence, stateTones, toneOf } from "../ui/states.tsx";
import { type Column, RowTitle, Table } from "../ui/table.tsx";
import { Ago, LabelLine, type Names, Ref } from "../ui/text.tsx";

interface Props<Row extends HostRow | DeviceRow> {
  kind: "host" | "device";
  table: Pick<FleetTable<never, Row>, "rows" | "synced">;
  columns: Column<Indexed<Row>>[];
  hint: string;
  empty: VNode;
}

function hostName(id = ""): Names {
  const host = hostTable.get(id);
  return host ? { [id]: host.name } : {};
}

/** What can be wrong with each kind. The filter lists these after its states. */
const TROUBLES = { host: ["conflict", "problem"], device: ["fault"] };

function troublesOf(row: HostRow | DeviceRow): string[] {
  if ("conflict" in row)
    return [...(row.conflict ? ["conflict"] : []), ...(row.problems.length > 0 ? ["problem"] : [])];
  return row.fault ? ["fault"] : [];
}

/** Every host or device that fits the address. Rows show as they arrive. */
function Inventory<Row extends HostRow | DeviceRow>({ kind, table, columns, hint, empty }: Props<Row>): VNode {
  const { q, state, presence, host, selector: selectorText } = route.value.query;
  const { selector, error } = readSelector(selectorText);
  const [all, synced] = [table.rows.value, table.synced.value];
  const found = searchFor(q);
  const rows = all.filter(
    (row) =>
      selector &&
      (!state || row.state === state || troublesOf(row).includes(state)) &&
      (!presence || row.online === (presence === "online")) &&
      (!host || ("host_id" in row ? row.host_id : row.id) === host) &&
      found(row.text) &&
      selectorMatches(selector, row.labels),
  );
  if (synced && all.length === 0) return empty;
  return (
    <>
      <Filters hint={hint} states={[...Object.keys(stateTones[kind]), ...TROUBLES[kind]]}>
        <Choice name="presence" any="Any presence" choices={{ online: "Online", offline: "Offline" }} />
      </Filters>
      <Failure error={error} />
      <div class="count">
        <span role="status" aria-busy={!synced}>
          {isFiltered() && `${formatNumber(rows.length)} of `}
          {plural(all.length, kind)}
          {!synced && " so far"}
        </span>
        <Scope name="host" names={hostName(host)} />
      </div>
      {rows.length > 0 && <Table name={`${kind}s`} rows={rows} columns={columns} idOf={({ id }) => id} />}
      {rows.length === 0 && !error && (synced ? <NoMatch /> : <Loading />)}
    </>
  );
}

function stateCell(row: HostRow | DeviceRow): VNode {
  const troubles = troublesOf(row);
  return (
    <div class="label-line">
      {toneOf(row.state) !== "good" ? (
        <Badge state={row.state} />
      ) : (
        troubles.length === 0 && <span class="usual">{capitalize(row.state)}</span>
      )}
      {troubles.map((trouble) => (
        <Badge key={trouble} state={trouble} tone="bad" />
      ))}
    </div>
  );
}

const hostColumns: Column<Indexed<HostRow>>[] = [
  { title: "Host", cell: ({ id, name }) => <RowTitle href={pageOf(id)} name={name} detail={id} /> },
  { title: "State", width: "15%", cell: stateCell },
  { title: "Labels", width: "33%", minor: true, cell: ({ labels }) => <LabelLine labels={labels} section="hosts" /> },
  { title: "Address", width: "14%", minor: true, cell: ({ address }) => <span class="mono">{address}</span> },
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

const deviceColumns: Column<Indexed<DeviceRow>>[] = [
  { title: "Device", cell: ({ id, name }) => <RowTitle href={pageOf(id)} name={name} detail={id} /> },
  { title: "Host", width: "17%", minor: true, cell: ({ host_id }) => <Ref id={host_id} names={hostName(host_id)} /> },
  { title: "State", width: "15%", cell: stateCell },
  { title: "Labels", width: "35%", minor: true, cell: ({ labels }) => <LabelLine labels={labels} section="devices" /> },
  { title: "Presence", width: "12%", cell: ({ online }) => <Presence online={online} /> },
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
  useEffect(() => hostTable.start(), []);
  return (
    <>
      <PageHeading title="Hosts" summary="The machines that your devices are plugged into.">
        <AddHostButton />
      </PageHeading>
      <Inventory
        kind="host"
        table={hostTable}
        columns={hostColumns}
        hint="Search by name, id, address or label"
        empty={<NoHosts />}
      />
    </>
  );
}

export function DevicesPage(): VNode {
  useEffect(() => {
    hostTable.start();
    deviceTable.start();
  }, []);
  const text = "Plug a USB or serial device into a host, and it appears here by itself.";
  return (
    <>
      <PageHeading title="Devices" summary="The boards, probes and adapters on every host." />
      <Inventory
        kind="device"
        table={deviceTable}
        columns={deviceColumns}
        hint="Search by name, id, host or label"
        empty={<Empty icon="device" title="No devices yet" text={text} />}
      />
    </>
  );
}
