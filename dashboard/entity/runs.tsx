import type { VNode } from "preact";
import type { RecentRun, RunResult } from "../../schemas/entities/stats.ts";
import { href, pageOf } from "../data/router.ts";
import { useRuns } from "../data/runs.ts";
import { formatTime } from "../ui/format.ts";
import { Failure, Panel } from "../ui/layout.tsx";
import type { Tone } from "../ui/states.tsx";

const RUNS_IN_ROW = 14;
const RUNS_IN_PANEL = 30;

const RESULTS: Record<RunResult, { text: string; tone: Tone }> = {
  passed: { text: "passed", tone: "good" },
  failed: { text: "failed", tone: "bad" },
  lab_fault: { text: "failed by the lab", tone: "warn" },
  cancelled: { text: "cancelled", tone: "quiet" },
  running: { text: "running", tone: "busy" },
};

function summaryOf(runs: RecentRun[]): string {
  return Object.entries(RESULTS)
    .map(([result, { text }]) => [runs.filter((run) => run.result === result).length, text])
    .flatMap(([count, text]) => (count ? `${count} ${text}` : []))
    .join(", ");
}

/** A mark for each run, the newest last. Trouble is taller too, so that it does not rest on colour alone. */
function Strip({ runs, inRow }: { runs: RecentRun[]; inRow?: boolean }): VNode {
  return (
    <ol class="runs" aria-label={`Recent runs: ${summaryOf(runs)}`}>
      {runs.map(({ task_id, action, started_at, result }) => {
        const title = `${action}: ${RESULTS[result].text}, ${formatTime(started_at)}`;
        return (
          <li key={task_id + started_at} class={RESULTS[result].tone}>
            <a href={pageOf(task_id)} title={title} tabIndex={inRow ? -1 : undefined}>
              <span>{title}</span>
            </a>
          </li>
        );
      })}
    </ol>
  );
}

/** For a row of a table. */
export function RunStrip({ deviceId }: { deviceId: string }): VNode | null {
  const { value: runs } = useRuns(deviceId, RUNS_IN_ROW);
  return runs?.length ? <Strip runs={runs} inRow /> : null;
}

export function RecentRunsPanel({ deviceId }: { deviceId: string }): VNode {
  const { value: runs, error } = useRuns(deviceId, RUNS_IN_PANEL);
  return (
    <Panel title="Recent runs" aside={<a href={href("stats")}>Compare</a>}>
      <div class="recent-runs">
        <Failure error={error} />
        {runs && runs.length > 0 && <Strip runs={runs} />}
        {runs && <small>{summaryOf(runs) || "Nothing has run on it yet."}</small>}
      </div>
    </Panel>
  );
}
