import type { VNode } from "preact";
import { Panel } from "./layout.tsx";
import type { Tone } from "./states.tsx";

export interface Layer<Point> {
  name: string;
  tone: Tone;
  /** How high it reaches. Each layer is drawn over those before it, so none may reach higher than they do. */
  top(point: Point): number;
  describe(point: Point): string;
}

interface Props<Point> {
  title: string;
  points: Point[];
  layers: Layer<Point>[];
  formatValue(value: number): string;
  /** The units that values are shown in, in rising order. The scale ends at a round number of one of them. */
  units?: number[];
}

const dates = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "numeric",
  minute: "2-digit",
});

/** The least round and even value that is not below the highest. */
function scaleFor(highest: number, units: number[]): number {
  const unit = units.findLast((each) => each <= highest) ?? (units[0] as number);
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(1, highest / unit / 2)));
  return 2 * unit * magnitude * Math.max(1, Math.ceil(highest / (2 * unit * magnitude)));
}

/** A column for each interval of time. */
export function Plot<Point extends { from: string }>(props: Props<Point>): VNode {
  const { title, points, layers, formatValue, units = [1] } = props;
  const scale = scaleFor(Math.max(...points.flatMap((point) => layers.map((layer) => layer.top(point)))), units);
  const dateOf = (point: Point | undefined): string => (point ? dates.format(new Date(point.from)) : "");
  const legend = (
    <ul class="legend">
      {layers.map(({ name, tone }) => (
        <li key={name} class="status">
          <span class={`dot ${tone}`} />
          {name}
        </li>
      ))}
    </ul>
  );
  return (
    <Panel title={title} aside={legend}>
      <figure class="plot">
        <div class="scale" aria-hidden="true">
          {[scale, scale / 2, 0].map((value) => (
            <span key={value}>{value === 0 ? "0" : formatValue(value)}</span>
          ))}
        </div>
        <div class="intervals">
          {points.map((point) => {
            const text = `From ${dateOf(point)}: ${layers.map((layer) => layer.describe(point)).join(", ")}`;
            return (
              <div key={point.from} role="img" aria-label={text} title={text}>
                {layers.map(({ name, tone, top }) => (
                  <span key={name} class={tone} style={{ height: `${(100 * top(point)) / scale}%` }} />
                ))}
              </div>
            );
          })}
        </div>
        <div class="times" aria-hidden="true">
          <span>{dateOf(points[0])}</span>
          <span>{dateOf(points[Math.floor(points.length / 2)])}</span>
          <span>Now</span>
        </div>
      </figure>
    </Panel>
  );
}
