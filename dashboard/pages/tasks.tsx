import type { VNode } from "preact";
import type { Task, TaskState } from "../../schemas/entities/task.ts";
import { call } from "../data/api.ts";
import { useLive, useLivePages } from "../data/live.ts";
import { pageOf, route } from "../data/router.ts";
import { RunTaskButton } from "../dialogs/run-task.tsx";
import { Filters, isFiltered, NoMatch, Scope, searchFor } from "../ui/filters.tsx";
import { formatNumber, plural } from "../ui/format.ts";
import { Empty, Failure, Loading, PageHeading } from "../ui/layout.tsx";
import { Status, stateTones } from "../ui/states.tsx";
import { type Column, RowTitle, Table } from "../ui/table.tsx";
import { Ago, LabelLine } from "../ui/text.tsx";
import { Elapsed } from "./task.tsx";

const PAGE = 200;

/** A word or two on why a task is in its state, where the state does not say it all. */
function reasonFor({ state, stopping, waiting, cause, attempts }: Task): string | undefined {
  const exitCode = attempts.at(-1)?.exit_code;
  if (stopping) return "stopping";
  if (cause === "action") return exitCode ? `exit code ${exitCode}` : undefined;
  return waiting?.reason ?? (cause && cause !== state ? cause : undefined);
}

const columns: Column<Task>[] = [
  { title: "Task", cell: ({ task_id, action }) => <RowTitle href={pageOf(task_id)} name={action} detail={task_id} /> },
  {
    title: "State",
    width: "15%",
    cell: (task) => (
      <>
        <Status state={task.state} />
        <div class="detail">{reasonFor(task)?.replaceAll("_", " ")}</div>
      </>
    ),
  },
  {
    title: "Target",
    width: "22%",
    minor: true,
    cell: ({ device_id, selector }) => <bdi class="mono">{device_id ?? selector}</bdi>,
  },
  { title: "Labels", width: "20%", minor: true, cell: ({ labels }) => <LabelLine labels={labels} section="tasks" /> },
  {
    title: "Time",
    width: "9%",
    minor: true,
    cell: ({ attempts }) => attempts.length > 0 && <Elapsed attempt={attempts.at(-1) as Task["attempts"][number]} />,
  },
  { title: "Submitted", width: "12%", cell: ({ created_at }) => <Ago time={created_at} /> },
];

export function TaskTable({ tasks }: { tasks: Task[] }): VNode {
  return <Table name="tasks" rows={tasks} columns={columns} idOf={({ task_id }) => task_id} />;
}

export function NoTasks(): VNode {
  const text = "A task runs an action, such as flashing or testing, on a device. Start one here or with `muster run`.";
  return <Empty icon="task" title="No tasks yet" text={text} />;
}

function wordsOf({ task_id, action, selector, device_id, labels }: Task): string {
  const terms = Object.entries(labels).map(([key, value]) => `${key}=${value}`);
  return [task_id, action, selector, device_id, ...terms].join(" ").toLowerCase();
}

export function TasksPage(): VNode {
  const { q = "", selector, state, host, device } = route.value.query;
  const filter = { selector, host_id: host, device_id: device, states: state ? [state as TaskState] : undefined };
  const { value, error, showMore } = useLivePages(
    (cursor) => call("tasks/list", { ...filter, cursor, limit: PAGE }),
    JSON.stringify(filter),
  );
  // An id finds its task however old that is.
  const reference = /^t_\w+$/.exec(q.trim())?.[0];
  const { value: byId } = useLive(async () => reference && call("tasks/resolve", { reference }), reference ?? "");
  const found = searchFor(q);
  const tasks = byId ? [byId] : value?.filter((task) => found(wordsOf(task)));
  const none = value?.length === 0 && !isFiltered();
  return (
    <>
      <PageHeading title="Tasks" summary="What runs, what waits, and what has finished.">
        <RunTaskButton primary />
      </PageHeading>
      {!none && <Filters hint="Search by action, id or label" states={Object.keys(stateTones.task)} />}
      <Failure error={error} />
      {!value && !error && <Loading />}
      {value && tasks && !none && (
        <div class="count">
          <span role="status">
            {q && `${formatNumber(tasks.length)} of `}
            {showMore && (q ? "the newest " : "The newest ")}
            {plural(value.length, "task")}
          </span>
          <Scope name="host" />
          <Scope name="device" />
        </div>
      )}
      {tasks && (tasks.length > 0 ? <TaskTable tasks={tasks} /> : none ? <NoTasks /> : <NoMatch />)}
      {showMore && (
        <button type="button" class="more" onClick={showMore}>
          {q ? "Search older tasks" : "Show older tasks"}
        </button>
      )}
    </>
  );
}
