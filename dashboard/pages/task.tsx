import type { VNode } from "preact";
import type { Inspection } from "../../schemas/entities/monitoring.ts";
import type { Attempt, Task } from "../../schemas/entities/task.ts";
import { formatBytes } from "../../schemas/text.ts";
import { call } from "../data/api.ts";
import { href } from "../data/router.ts";
import { hasRole, owns } from "../data/session.ts";
import { RunTaskButton } from "../dialogs/run-task.tsx";
import { FilesPanel } from "../entity/files.tsx";
import { LabelsPanel } from "../entity/labels.tsx";
import { LogPanel } from "../entity/log.tsx";
import { EntityPage, type Verdict, verdictOf } from "../entity/page.tsx";
import { Action } from "../ui/action.tsx";
import { formatDuration, formatTime } from "../ui/format.ts";
import { DataFacts, Facts, Panel } from "../ui/layout.tsx";
import { Badge, toneOf } from "../ui/states.tsx";
import { Ago, type Names, now, Ref } from "../ui/text.tsx";

/** How long an attempt took, or has taken so far. */
export function Elapsed({ attempt: { started_at, ended_at } }: { attempt: Attempt }): VNode {
  const ms = (ended_at ? Date.parse(ended_at) : now.value) - Date.parse(started_at);
  return <>{formatDuration(ended_at ? ms : ms - (ms % 1000))}</>;
}

function taskVerdict(inspection: Inspection, { state, ended_at, attempts, waiting }: Task): Verdict {
  const { diagnosis } = inspection;
  const last = attempts.at(-1);
  if (state === "succeeded")
    return {
      tone: last?.upload_error ? "warn" : "good",
      title: "It succeeded",
      findings: last ? [`It ran on ${last.device_id}.`, ...diagnosis] : diagnosis,
    };
  if (ended_at) {
    const findings = last?.message ? [...diagnosis, last.message] : diagnosis;
    return { tone: toneOf(state), title: "Why did it not succeed?", findings };
  }
  if (state === "offered" || waiting?.reason === "busy")
    return { tone: "busy", title: "It is waiting its turn", findings: diagnosis };
  const verdict = verdictOf(inspection, `It is running on ${last?.device_id}.`);
  return verdict.tone === "good" ? { ...verdict, tone: "busy" } : verdict;
}

function AttemptPanel({ attempt, names }: { attempt: Attempt; names: Names }): VNode {
  const { output, outcome, late, uploading } = attempt;
  return (
    <Panel title={`Attempt ${attempt.attempt}`} aside={<Badge state={outcome ?? "running"} />}>
      <Facts
        facts={{
          Device: <Ref id={attempt.device_id} names={names} />,
          Host: <Ref id={attempt.host_id} names={names} />,
          Time: <Elapsed attempt={attempt} />,
          "Exit code": attempt.exit_code,
          Message: attempt.message,
          Uploading: uploading && `${formatBytes(uploading.sent_bytes)} of ${formatBytes(uploading.total_bytes)}`,
          "Late result": late?.outcome,
        }}
      />
      {output !== undefined && output !== null && <DataFacts data={typeof output === "object" ? output : { output }} />}
    </Panel>
  );
}

export function TaskPage({ inspection }: { inspection: Inspection }): VNode {
  const task = inspection.task as Task;
  const { task_id, state, stopping, ended_at, holds, params = {}, labels } = task;
  const { names } = inspection;
  const mine = hasRole("runner") && owns(task);
  const readable = mine || (hasRole("runner") && task.share_logs === true);
  const roleLogs = task.roles?.map(
    ({ name, task_id }) => task_id && <LogPanel key={task_id} taskId={task_id} role={name} />,
  );
  const device = task.device_id
    ? { device_id: task.device_id, name: names[task.device_id] ?? task.device_id }
    : undefined;
  return (
    <EntityPage
      inspection={inspection}
      name={task.action}
      badges={
        <>
          <Badge state={state} />
          {stopping && <Badge state="stopping" tone="warn" />}
          <span>
            submitted <Ago time={task.created_at} /> by <Ref id={task.submitter} names={names} />
          </span>
        </>
      }
      actions={
        mine && (
          <>
            {ended_at && task.action !== "reserve" && <RunTaskButton device={device} earlier={task} primary />}
            {(!ended_at || holds) && !stopping && (
              <Action class="danger" run={() => call("tasks/cancel", { task_id })}>
                Cancel task
              </Action>
            )}
          </>
        )
      }
      verdict={taskVerdict(inspection, task)}
      wide={readable && (task.attempts.length > 0 ? <LogPanel taskId={task_id} /> : roleLogs)}
    >
      {readable ? (
        <FilesPanel task={task} />
      ) : (
        <p class="note quiet">Only its submitter and admins can see its log, parameters and files.</p>
      )}
      <Panel title="Request">
        <Facts
          facts={{
            Device: task.device_id && <Ref id={task.device_id} names={names} />,
            Selector: task.selector && (
              <a class="mono" href={href("devices", { selector: task.selector })}>
                <bdi>{task.selector}</bdi>
              </a>
            ),
            Priority: task.priority,
            Attempts: task.roles ? undefined : `${task.attempts.length} of ${task.max_attempts}`,
            "Held until": !ended_at && task.hold_until && formatTime(task.hold_until),
            "Time limit": task.timeout_ms && formatDuration(task.timeout_ms),
          }}
        />
        {Object.keys(params).length > 0 && <DataFacts data={params} />}
      </Panel>
      {task.attempts.toReversed().map((attempt) => (
        <AttemptPanel key={attempt.attempt} attempt={attempt} names={names} />
      ))}
      {Object.keys(labels).length > 0 && <LabelsPanel labels={labels} section="tasks" />}
    </EntityPage>
  );
}
