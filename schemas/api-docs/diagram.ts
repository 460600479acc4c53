import type { Statechart } from "../entities/monitoring.ts";

type Region = Statechart["regions"][number];

/** Events between the same two states share an arrow. */
function linesOf({ initial, states, transitions }: Region): string[] {
  const arrows = new Map<string, string[]>();
  for (const { from, to, event, guard } of transitions) {
    const arrow = `${from} --> ${to}`;
    arrows.set(arrow, [...(arrows.get(arrow) ?? []), guard ? `${event} [${guard}]` : event]);
  }
  return [
    `[*] --> ${initial}`,
    ...[...arrows].map(([arrow, events]) => `${arrow}: ${events.join(", ")}`),
    ...states.filter(({ final }) => final).map(({ name }) => `${name} --> [*]`),
  ];
}

function indent(lines: string[]): string[] {
  return lines.map((line) => `  ${line}`);
}

/** A machine as a Mermaid state diagram, with the `current` states lit. */
export function mermaidOf({ regions }: Statechart, current: string[] = []): string {
  const body = regions.flatMap((region) =>
    regions.length === 1 ? linesOf(region) : [`state ${region.name} {`, ...indent(linesOf(region)), "}"],
  );
  const lit = ["classDef current fill:#2563eb,color:#fff", `class ${current.join(",")} current`];
  return ["stateDiagram-v2", ...indent([...body, ...(current.length > 0 ? lit : [])])].join("\n");
}
