import type { VNode } from "preact";
import { useMemo } from "preact/hooks";
import type { Figures, Stats, StatsGrouping } from "../../schemas/entities/stats.ts";
import { formatTerm } from "../../schemas/selector.ts";
import { call } from "../data/api.ts";
import { useLive } from "../data/live.ts";
import { href, pageOf, route, setQuery } from "../data/router.ts";
import { RunStrip } from "../entity/runs.tsx";
import { capitalize, formatDuration, formatNumber, plural } from "../ui/format.ts";
import { Empty, Failure, Loading, PageHeading } from "../ui/layout.tsx";
import { type Layer, Plot } from "../ui/plot.tsx";
import type { Tone } from "../ui/states.tsx";
import { type Column, RowTitle, Table } from "../ui/table.tsx";

type Item = Stats["items"][number];
type Point = NonNullable<Stats["series"]>[number];

const HOUR_MS = 3_600_000;
/** An answer reads every task of the period, so it is asked for far less often than other pages' are. */
const REUSE_MS = 30_000;
const PERIODS = {
  "1h": { text: "Last hour", since_ms: HOUR_MS, intervals: 30 },
  "24h": { text: "Last 24 hours", since_ms: 24 * HOUR_MS, intervals: 24 },
  "7d": { text: "Last 7 days", since_ms: 7 * 24 * HOUR_MS, intervals: 28 },
  "30d": { text: "Last 30 days", since_ms: 30 * 24 * HOUR_MS, intervals: 30 },
};
const GROUPINGS: StatsGrouping[] = ["device", "pool", "action", "key"];

const percent = (share: number): string => `${formatNumber(100 * share)}%`;

function formatWait(ms: number | null): string {
  if (ms === null) return "–";
  return ms < 1000 ? `${ms} ms` : formatDuration(ms).replace(/ 0 (s|min)$/, "");
}

const RUN_LAYERS: Layer<Point>[] = [
  { name: "Runs", tone: "quiet", top: ({ runs }) => runs, describe: ({ runs }) => plural(runs, "run") },
  {
    name: "Lab faults",
    tone: "warn",
    top: ({ failures, lab_faults }) => failures + lab_faults,
    describe: ({ lab_faults }) => plural(lab_faults, "lab fault"),
  },
  {
    name: "Failures",
    tone: "bad",
    top: ({ failures }) => failures,
    describe: ({ failures }) => plural(failures, "failure"),
  },
];

function waitLayer(name: string, tone: Tone, field: "wait_p95_ms" | "wait_median_ms"): Layer<Point> {
  return { name, tone, top: (point) => point[field] ?? 0, describe: (point) => `${name} ${formatWait(point[field])}` };
}

const WAIT_LAYERS = [waitLayer("p95", "quiet", "wait_p95_ms"), waitLayer("Median", "busy", "wait_median_ms")];

function Meter({ text, share, tone }: { text: string; share: number; tone: Tone }): VNode {
  return (
    <div class={`meter ${tone}`}>
      {text}
      <div>
        <span style={{ width: `${100 * share}%` }} />
      </div>
    </div>
  );
}

function shareOfRuns(count: number, { runs }: Figures, tone: Tone): VNode {
  const text = count > 0 ? `${formatNumber(count)} (${percent(count / runs)})` : "0";
  return <Meter text={text} share={count && count / runs} tone={tone} />;
}

function titleOf(by: StatsGrouping, { id, name }: Item): VNode {
  if (by === "device") return <RowTitle href={pageOf(id)} name={name} detail={id} />;
  if (by === "pool" && id)
    return <RowTitle href={href("stats", { ...route.value.query, by: "device", pool: id })} name={name} detail="" />;
  return <bdi>{name || "Deleted devices"}</bdi>;
}

function columnsFor(by: StatsGrouping): Column<Item>[] {
  const recent: Column<Item> = {
    title: "Recent runs",
    width: "140px",
    minor: true,
    cell: ({ id }) => <RunStrip deviceId={id} />,
  };
  return [
    { title: capitalize(by), cell: (item) => titleOf(by, item) },
    ...(by === "device" ? [recent] : []),
    { title: "Runs", width: "8%", minor: true, cell: ({ runs }) => formatNumber(runs) },
    { title: "Failures", width: "13%", cell: (item) => shareOfRuns(item.failures, item, "bad") },
    { title: "Lab faults", width: "13%", cell: (item) => shareOfRuns(item.lab_faults, item, "warn") },
    {
      title: "Utilisation",
      width: "13%",
      minor: true,
      cell: ({ utilisation }) => <Meter text={percent(utilisation)} share={utilisation} tone="busy" />,
    },
    { title: "Median wait", width: "10%", minor: true, cell: ({ wait_median_ms }) => formatWait(wait_median_ms) },
    { title: "p95 wait", width: "10%", minor: true, cell: ({ wait_p95_ms }) => formatWait(wait_p95_ms) },
  ];
}

function Report({ by, items, omitted, total, series = [] }: Stats): VNode {
  if (total.runs === 0 && total.busy_ms === 0)
    return <Empty icon="chart" title="No runs" text="Nothing has run in this period. Try a longer one." />;
  const summary = [
    plural(total.runs, "run"),
    plural(total.failures, "failure"),
    plural(total.lab_faults, "lab fault"),
    `${percent(total.utilisation)} utilisation`,
    `median wait ${formatWait(total.wait_median_ms)}`,
    `p95 ${formatWait(total.wait_p95_ms)}`,
  ];
  return (
    <>
      <div class="plots">
        <Plot title="Runs" points={series} layers={RUN_LAYERS} formatValue={formatNumber} />
        <Plot
          title="Queue wait"
          points={series}
          layers={WAIT_LAYERS}
          formatValue={formatWait}
          units={[1, 1000, 60_000, HOUR_MS]}
        />
      </div>
      <div class="count">
        <span role="status">
          {summary.join(" · ")}
          {omitted > 0 && ` · ${plural(omitted, `more ${by}`)} not listed`}
        </span>
      </div>
      <Table name={`Statistics by ${by}`} rows={items} columns={columnsFor(by)} idOf={({ id }) => id} />
    </>
  );
}

function Select({ name, value, choices }: { name: string; value: string; choices: [string, string][] }): VNode {
  return (
    <select
      aria-label={capitalize(name)}
      value={value}
      onChange={({ currentTarget }) => setQuery({ [name]: currentTarget.value })}
    >
      {choices.map(([choice, text]) => (
        <option key={choice} value={choice}>
          {text}
        </option>
      ))}
    </select>
  );
}

/** Asks again only once the last answer is old. */
function reusing(load: () => Promise<Stats>): () => Promise<Stats> {
  let last: { stats: Stats; at: number } | undefined;
  return async () => {
    if (!last || performance.now() - last.at > REUSE_MS) last = { stats: await load(), at: performance.now() };
    return last.stats;
  };
}

function Live({
  by,
  since,
  pool,
}: {
  by: StatsGrouping;
  since: keyof typeof PERIODS;
  pool: string | undefined;
}): VNode {
  const { since_ms, intervals } = PERIODS[since];
  const selector = pool && formatTerm("pool", pool);
  const load = useMemo(() => reusing(() => call("fleet/stats", { by, since_ms, intervals, selector })), []);
  const { value, error } = useLive(load, "");
  if (error) return <Failure error={error} />;
  return value ? <Report {...value} /> : <Loading />;
}

export function StatsPage(): VNode {
  const { query } = route.value;
  const by = GROUPINGS.find((each) => each === query.by) ?? "device";
  const since = (Object.keys(PERIODS).find((each) => each === query.since) ?? "7d") as keyof typeof PERIODS;
  const summary = query.pool ? (
    <span>
      In the pool <bdi>{query.pool}</bdi>. <a href={href("stats", { ...query, pool: undefined })}>See every pool</a>
    </span>
  ) : (
    "What ran, what failed, and how long it waited."
  );
  return (
    <>
      <PageHeading title="Statistics" summary={summary}>
        <Select name="by" value={by} choices={GROUPINGS.map((each) => [each, `By ${each}`])} />
        <Select name="since" value={since} choices={Object.entries(PERIODS).map(([each, { text }]) => [each, text])} />
      </PageHeading>
      <Live key={`${by} ${since} ${query.pool}`} by={by} since={since} pool={query.pool} />
    </>
  );
}
