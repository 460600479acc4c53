import { mermaidOf } from "../../schemas/api-docs/diagram.ts";
import type { Inspection, Statechart } from "../../schemas/entities/monitoring.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { withController } from "../remote/requests.ts";
import { historyColumns, printTable } from "../remote/tables.ts";
import { escapeControls, print, printJson } from "../terminal.ts";

interface InspectFlags extends RemoteFlags {
  mermaid?: boolean;
  stately?: boolean;
}

function explain({ kind, id, host, device, task, states, accepts, diagnosis, timeline, names }: Inspection): void {
  print(escapeControls(`The ${kind} ${id} (${(host ?? device)?.name ?? task?.action}) is ${states.join(" and ")}.`));
  for (const finding of diagnosis) print(escapeControls(`  ${finding}`));
  print(accepts.length > 0 ? `Events that would move it: ${accepts.join(", ")}.\n` : "No event can move it.\n");
  // Anybody can choose any name, so the id is always shown too.
  const named = (who: string): string => (who !== id && names[who] ? `${who} (${names[who]})` : who);
  const { TIME, ...otherColumns } = historyColumns;
  printTable(timeline, {
    TIME,
    ...(timeline.some(({ subject }) => subject !== id) && {
      OF: ({ subject, others }) =>
        subject === id ? "" : named(subject) + (others ? ` and ${others.length} more` : ""),
    }),
    ...otherColumns,
    BY: ({ by }) => named(by),
  });
}

export function inspect(reference: string, flags: InspectFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const inspection = await controller.request("fleet/inspect", { reference });
    if (!flags.mermaid && !flags.stately) return flags.json ? printJson(inspection) : explain(inspection);
    const { items } = await controller.request("fleet/machines", {});
    const chart = items.find(({ kind }) => kind === inspection.machine) as Statechart;
    if (flags.mermaid) print(mermaidOf(chart, inspection.states));
    else printJson(chart.definition);
  });
}
