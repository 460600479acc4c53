import type { VNode } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import type { HistoryEntry } from "../../schemas/entities/fleet.ts";
import type { Inspection, MachineKind } from "../../schemas/entities/monitoring.ts";
import { Problem } from "../../schemas/errors.ts";
import { call, serverReachable } from "../data/api.ts";
import { Failure, Loading, Panel } from "../ui/layout.tsx";
import { toneOf } from "../ui/states.tsx";
import { Ago } from "../ui/text.tsx";
import type { Box, Drawing } from "./chart-layout.ts";

type Chart = (Drawing & { name: string; initial: string })[];

const ARROWHEAD = { markerWidth: 8, markerHeight: 8, refX: 6, refY: 4, orient: "auto", markerUnits: "userSpaceOnUse" };

const charts = new Map<MachineKind, Chart>();

async function loadChart(kind: MachineKind): Promise<Chart> {
  const layout = import("./chart-layout.ts").catch(() => Promise.reject(new Problem("Reload the page to draw this.")));
  const [{ draw }, { items }] = await Promise.all([layout, call("fleet/machines", {})]);
  const regions = items.find((machine) => machine.kind === kind)?.regions ?? [];
  const chart = regions.map((region) => ({ ...draw(region), name: region.name, initial: region.initial }));
  charts.set(kind, chart);
  return chart;
}

/** The transitions of the last event that changed a state. One event can change several regions. */
function lastTransitions({ id, timeline }: Inspection): HistoryEntry[] {
  const transitions = timeline.filter(({ subject, from, to }) => subject === id && from !== null && from !== to);
  const last = transitions.at(-1);
  return transitions.filter(({ at, event }) => at === last?.at && event === last.event);
}

function corner({ x, y, width, height }: Box, inset = 0): Box {
  return { x: x - width / 2 + inset, y: y - height / 2 + inset, width: width - 2 * inset, height: height - 2 * inset };
}

interface RegionProps {
  region: Chart[number];
  current: string[];
  accepts: string[];
  transitions: HistoryEntry[];
}

function RegionChart({ region, current, accepts, transitions }: RegionProps): VNode {
  const { name, initial, width, height, states, arrows } = region;
  const state = states.find(({ name }) => current.includes(name))?.name;
  const looks = arrows.map((arrow) => {
    const taken = transitions.find(({ from, to }) => from === arrow.from && to === arrow.to)?.event;
    const open = arrow.from === state && arrow.lines.some(({ event }) => accepts.includes(event));
    return { ...arrow, taken, look: taken ? "lit" : open ? "open" : "idle" };
  });
  const figure = useRef<HTMLElement>(null);
  // On a narrow screen the chart scrolls, and keeps the current state in view.
  useLayoutEffect(() => {
    const { scrollWidth, clientWidth } = figure.current as HTMLElement;
    const x = states.find(({ name }) => name === state)?.x ?? 0;
    figure.current?.scrollTo((x / width) * scrollWidth - clientWidth / 2, 0);
  }, [state]);
  // What matters is drawn last, so that nothing crosses over it.
  const drawn = ["idle", "open", "lit"].flatMap((look) => looks.filter((arrow) => arrow.look === look));
  return (
    <figure ref={figure} class="region" style={{ "--width": `${width}px` }}>
      <figcaption>{name}</figcaption>
      <svg viewBox={`0 0 ${width} ${height}`} role="img" aria-label={`The ${name} is ${state}`}>
        {["idle", "open", "lit"].map((look) => (
          <marker key={look} id={`${name}-${look}`} class={look} {...ARROWHEAD}>
            <path d="M0 .5 7 4 0 7.5z" />
          </marker>
        ))}
        {drawn.map(({ from, to, path, look }) => (
          <path key={`${from} ${to}`} class={`arrow ${look}`} d={path} marker-end={`url(#${name}-${look})`} />
        ))}
        {drawn.map(({ from, to, lines, look, taken, ...box }) => (
          <g key={`${from} ${to}`} class={`events ${look}`}>
            <rect {...corner(box)} rx="4" />
            {lines.map(({ event, text }, index) => (
              <text
                key={text}
                class={event === taken ? "taken" : undefined}
                x={box.x}
                y={corner(box, 1).y + ((index + 0.5) * (box.height - 2)) / lines.length}
              >
                {text}
              </text>
            ))}
          </g>
        ))}
        {states.map((box) => (
          <g key={box.name} class={box.name === state ? `state current ${toneOf(box.name)}` : "state"}>
            {box.name === initial && (
              <path class="start" d={`M${corner(box).x - 2} ${box.y}h-16a2.5 2.5 0 1 0 0 .01`} />
            )}
            {box.name === state && <rect class="halo" {...corner(box, -4)} rx="12" />}
            <rect {...corner(box)} rx="8" />
            {box.final && <rect class="final" {...corner(box, 3)} rx="5.5" />}
            <text x={box.x} y={box.y}>
              {box.name}
            </text>
          </g>
        ))}
      </svg>
    </figure>
  );
}

/** The machine that the server runs for this kind, with this entity's current state and last transitions. */
export function StatechartPanel({ inspection }: { inspection: Inspection }): VNode {
  const { machine: kind, states, accepts } = inspection;
  const [{ chart, error }, setLoaded] = useState<{ chart?: Chart; error?: unknown }>({ chart: charts.get(kind) });
  useEffect(() => {
    if (chart) return;
    loadChart(kind).then(
      (chart) => setLoaded({ chart }),
      (error: unknown) => setLoaded({ error }),
    );
  }, [serverReachable.value]);
  const transitions = lastTransitions(inspection);
  const last = transitions[0] && (
    <span class="faint">
      Last transition <code class="lit">{transitions[0].event}</code> <Ago time={transitions[0].at} />
    </span>
  );
  return (
    <Panel title="State machine" aside={last}>
      <div class="statechart">
        <Failure error={error} />
        {!chart && !error && <Loading />}
        {chart?.map((region) => (
          <RegionChart key={region.name} region={region} current={states} accepts={accepts} transitions={transitions} />
        ))}
      </div>
    </Panel>
  );
}
