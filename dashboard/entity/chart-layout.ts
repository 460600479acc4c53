import { type EdgeLabel, Graph, layout, type NodeLabel, type Point } from "@dagrejs/dagre";
import type { Statechart } from "../../schemas/entities/monitoring.ts";

export type Region = Statechart["regions"][number];
type Transition = Region["transitions"][number];

const LINE_PX = 15;
/** Room for the dot and arrow that mark the initial state. */
const MARGIN = { marginx: 28, marginy: 10 };
const STATE_HEIGHT = 36;
const STATE_CHARACTER_PX = 7.4;
const EVENT_CHARACTER_PX = 6.7;
const ARROW_GAP_PX = 2;
const ARROWHEAD_PX = 6;

export interface Box {
  x: number;
  y: number;
  width: number;
  height: number;
}

export interface Drawing {
  width: number;
  height: number;
  /** Boxes are placed by their centres. */
  states: (Region["states"][number] & Box)[];
  /** One arrow stands for every transition between the same two states. */
  arrows: (Box & { from: string; to: string; path: string; lines: { event: string; text: string }[] })[];
}

function caption({ event, guard }: Transition): string {
  return guard ? `${event} [${guard}]` : event;
}

/** A smooth line from the first point to the last, through those between. */
function curveThrough(points: Point[]): string {
  const at = (index: number): Point => points.at(index) as Point;
  const tip = at(-1);
  const neck = { x: tip.x - Math.sign(tip.x - at(-2).x) * ARROWHEAD_PX, y: tip.y };
  const segments = [...points.slice(1, -1), neck].map((to, index) => {
    const from = at(index);
    const middle = (from.x + to.x) / 2;
    return `C${middle},${from.y} ${middle},${to.y} ${to.x},${to.y}`;
  });
  return `M${at(0).x},${at(0).y}${segments.join("")}H${tip.x}`;
}

/** Spreads the ends of arrows along the sides of their states, in the order in which they approach. */
function attach(routes: { ends: [Box, Box]; points: Point[] }[]): void {
  const ends = routes.flatMap(({ ends: [from, to], points }) => [
    { box: from, point: points[0] as Point, next: points[1] as Point, gap: 0 },
    { box: to, point: points.at(-1) as Point, next: points.at(-2) as Point, gap: ARROW_GAP_PX },
  ]);
  const sideOf = ({ box, next }: (typeof ends)[number]): number => (next.x < box.x ? -1 : 1);
  for (const end of ends) {
    const { box, point, gap } = end;
    const sharing = ends.filter((other) => other.box === box && sideOf(other) === sideOf(end));
    const place = sharing.sort((one, other) => one.next.y - other.next.y).indexOf(end);
    point.x = box.x + sideOf(end) * (box.width / 2 + gap);
    point.y = box.y + (place - (sharing.length - 1) / 2) * Math.min(10, (box.height - 10) / sharing.length);
  }
}

/** Lays one region out from left to right. */
export function draw({ states, transitions }: Region): Drawing {
  // Arrows that fan out widely need more room to bend.
  const ranksep = Math.max(56, 8 * transitions.length);
  const graph = new Graph().setGraph({ rankdir: "LR", nodesep: 22, edgesep: 14, ranksep, ...MARGIN });
  for (const { name } of states) {
    graph.setNode(name, { width: 36 + name.length * STATE_CHARACTER_PX, height: STATE_HEIGHT });
  }
  for (const transition of transitions) {
    const { from, to, event } = transition;
    const lines = [...(graph.edge(from, to)?.lines ?? []), { event, text: caption(transition) }];
    const width = 8 + Math.max(...lines.map(({ text }) => text.length)) * EVENT_CHARACTER_PX;
    graph.setEdge(from, to, { lines, width, height: lines.length * LINE_PX + 2, labelpos: "c" });
  }
  layout(graph);

  const boxOf = (name: string): Box => graph.node(name) as NodeLabel as Box;
  const routes = graph.edges().map(({ v: from, w: to }) => {
    const { points, ...label } = graph.edge(from, to) as EdgeLabel & Drawing["arrows"][number] & { points: Point[] };
    // The line runs level behind its label.
    const half = (Math.sign(boxOf(to).x - boxOf(from).x) * label.width) / 2;
    const levelled = points.flatMap(({ x, y }, index) =>
      x === label.x && index > 0 && index < points.length - 1
        ? [-half, half].map((dx) => ({ x: x + dx, y }))
        : { x, y },
    );
    return { ...label, from, to, points: levelled, ends: [boxOf(from), boxOf(to)] as [Box, Box] };
  });
  attach(routes);
  return {
    ...(graph.graph() as Pick<Box, "width" | "height">),
    states: states.map((state) => ({ ...boxOf(state.name), ...state })),
    arrows: routes.map((route) => ({ ...route, path: curveThrough(route.points) })),
  };
}
