import type { VNode } from "preact";
import type { Concern, EntityKind, FleetStatus } from "../../schemas/entities/monitoring.ts";
import { call } from "../data/api.ts";
import { useLive } from "../data/live.ts";
import { href, pageOf } from "../data/router.ts";
import { AddHostButton } from "../dialogs/add-host.tsx";
import { RunTaskButton } from "../dialogs/run-task.tsx";
import { capitalize, formatNumber, plural } from "../ui/format.ts";
import { Icon } from "../ui/icons.tsx";
import { Failure, Loading, PageHeading, Panel } from "../ui/layout.tsx";
import { Status, stateTones, type Tone, toneOf } from "../ui/states.tsx";
import { Prose } from "../ui/text.tsx";
import { NoHosts } from "./inventory.tsx";
import { NoTasks, TaskTable } from "./tasks.tsx";

const RECENT_TASKS = 5;
/** Enough of an id to tell apart things of one name. */
const SHORT_ID = 8;
/** How far back `fleet/status` looks for finished tasks. */
const COUNTED_TASKS = 1000;

const TONES: Record<Concern["severity"], Tone> = { error: "bad", warning: "warn", notice: "quiet" };

function sumOf(states: Record<string, number>): number {
  return Object.values(states).reduce((sum, count) => sum + count, 0);
}

interface TallyProps {
  kind: EntityKind;
  figure: number;
  caption: string;
  states: Record<string, number>;
  /** How many of those in the first state are offline. */
  offline?: number;
}

/** The parts of a tally's bar. What has left the fleet is in none, and what is offline is never green. */
function segmentsOf({ kind, states, offline = 0 }: TallyProps): { name: string; tone: Tone; count: number }[] {
  const inFleet = Object.keys(stateTones[kind]).filter((state) => state !== "revoked" && state !== "retired");
  const segments = inFleet.map((name, index) => ({
    name,
    tone: toneOf(name),
    count: (states[name] ?? 0) - (index === 0 ? offline : 0),
  }));
  return [...segments, { name: "offline", tone: "bad" as const, count: offline }].filter(({ count }) => count > 0);
}

function Tally(props: TallyProps): VNode {
  const { kind, figure, caption, states, offline = 0 } = props;
  const section = `${kind}s`;
  const counts = Object.keys(stateTones[kind]).map((state) => ({ state, count: states[state] ?? 0 }));
  return (
    <section class="panel tally" aria-label={capitalize(section)}>
      <h2>
        <a href={href(section)}>
          <Icon name={kind} />
          {capitalize(section)}
        </a>
      </h2>
      <p>
        <strong>{formatNumber(figure)}</strong> {caption}
      </p>
      <div class="bar">
        {segmentsOf(props).map(({ name, tone, count }) => (
          <span key={name} class={tone} title={`${formatNumber(count)} ${name}`} style={{ flexGrow: count }} />
        ))}
      </div>
      <ul>
        {counts
          .filter(({ state, count }) => state !== "offered" || count > 0)
          .map(({ state, count }) => (
            <li key={state} class={count === 0 ? "zero" : undefined}>
              <a href={href(section, { state })}>
                <Status state={state} /> <span>{formatNumber(count)}</span>
              </a>
            </li>
          ))}
        {offline > 0 && (
          <li>
            <a href={href(section, { state: counts[0]?.state as string, presence: "offline" })}>
              <Status state="offline" tone="bad" /> <span>{formatNumber(offline)}</span>
            </a>
          </li>
        )}
      </ul>
      {kind === "task" && sumOf(states) >= COUNTED_TASKS && (
        <small>Finished ones count among the last {formatNumber(COUNTED_TASKS)}.</small>
      )}
    </section>
  );
}

function ConcernRow({ kind, severity, summary, filter, count, examples }: Concern): VNode {
  return (
    <li class={TONES[severity]}>
      <div>
        <h3>
          <Icon name="alert" />
          {summary}
        </h3>
        {filter && count > examples.length && <a href={href(`${kind}s`, filter)}>See all</a>}
      </div>
      <ul>
        {examples.map(({ id, name, detail }) => (
          <li key={id}>
            {kind !== "host" && kind !== "device" && kind !== "task" ? (
              <bdi>{name}</bdi>
            ) : (
              <a href={pageOf(id)}>
                <bdi>{name}</bdi>
                {kind !== "task" && <span class="detail mono">{id.slice(0, SHORT_ID)}</span>}
              </a>
            )}
            <span>
              <Prose text={detail} />
            </span>
          </li>
        ))}
      </ul>
    </li>
  );
}

function RecentTasks(): VNode {
  const { value, error } = useLive(() => call("tasks/list", { limit: RECENT_TASKS, names: true, history: false }), "");
  return (
    <Panel title="Recent tasks" aside={<a href={href("tasks")}>See all</a>}>
      <Failure error={error} />
      {value && (value.items.length > 0 ? <TaskTable tasks={value.items} names={value.names} /> : <NoTasks />)}
    </Panel>
  );
}

/** A device may well be unplugged or switched off on purpose, so that is no concern. Nor is it a reason for a tick. */
function AllClear({ absent }: { absent: number }): VNode {
  if (absent === 0) {
    return (
      <p class="all-clear good">
        <Icon name="check" />
        Nothing does. No host is offline or waits for approval, no device is in trouble, and every task can be served.
      </p>
    );
  }
  return (
    <p class="all-clear quiet">
      <Icon name="alert" />
      <span>
        Nothing does, unless you expect{" "}
        <a href={href("devices", { state: "enrolled", presence: "offline" })}>{plural(absent, "offline device")}</a> to
        be attached.
      </span>
    </p>
  );
}

function Overview({ hosts, devices, tasks, attention }: FleetStatus): VNode {
  if ([hosts, devices, tasks].every(({ states }) => sumOf(states) === 0) && attention.length === 0) return <NoHosts />;
  const online = ({ online, offline, total, states }: FleetStatus["hosts" | "devices"]): Omit<TallyProps, "kind"> => ({
    figure: online,
    caption: `of ${formatNumber(total)} online`,
    offline,
    states,
  });
  const { running, queued } = tasks.states;
  return (
    <div class="stack">
      <div class="tallies">
        <Tally kind="host" {...online(hosts)} />
        <Tally kind="device" {...online(devices)} />
        <Tally kind="task" figure={running} caption={`running, ${formatNumber(queued)} queued`} states={tasks.states} />
      </div>
      <Panel title="Needs attention">
        {attention.length === 0 ? (
          <AllClear absent={devices.offline} />
        ) : (
          <ul class="concerns">
            {attention.map((concern) => (
              <ConcernRow key={concern.concern} {...concern} />
            ))}
          </ul>
        )}
      </Panel>
      <RecentTasks />
    </div>
  );
}

export function FleetPage({ status }: { status: FleetStatus | undefined }): VNode {
  return (
    <>
      <PageHeading title="Fleet" summary="Every host, device and task, as it is now.">
        <RunTaskButton />
        <AddHostButton />
      </PageHeading>
      {status ? <Overview {...status} /> : <Loading />}
    </>
  );
}
