import type { VNode } from "preact";
import type { Task, TaskState } from "../../schemas/entities/task.ts";
import { call } from "../data/api.ts";
import { useList } from "../data/list.ts";
import { pageOf } from "../data/router.ts";
import { RunTaskButton } from "../dialogs/run-task.tsx";
import { Filters, Scope } from "../ui/filters.tsx";
import { Empty, PageHeading } from "../ui/layout.tsx";
import { countNewest, PagedList } from "../ui/list.tsx";
import { Status, stateTones } from "../ui/states.tsx";
import { type Column, RowTitle, Table } from "../ui/table.tsx";
import { Ago, LabelLine, type Names, Ref } from "../ui/text.tsx";
import { Elapsed } from "./task.tsx";

/** A word or two on why a task is in its state, where the state does not say it all. */
function reasonFor({ state, stopping, waiting, cause, attempts }: Task): string | undefined {
  const exitCode = attempts.at(-1)?.exit_code;
  if (stopping) return "stopping";
  if (cause === "action") return exitCode ? `exit code ${exitCode}` : undefined;
  return waiting?.reason ?? (cause && cause !== state ? cause : undefined);
}

/** What a task asked for, and below that the device that it got. */
function Target({ task, names }: { task: Task; names: Names }): VNode {
  const { device_id, selector, roles, holds, attempts } = task;
  const last = attempts.at(-1);
  const given = last?.device_id ?? holds;
  const asked = roles?.map((role) => `${role.name}: ${role.device_id ?? role.selector}`).join(" ") ?? selector;
  return (
    <>
      {device_id ? <Ref id={device_id} names={names} /> : <bdi class="mono">{asked || "any device"}</bdi>}
      <div class="detail">
        {given && !device_id && <Ref id={given} names={names} />}
        {last && " on "}
        {last && <Ref id={last.host_id} names={names} />}
      </div>
    </>
  );
}

const columnsWith = (names: Names): Column<Task>[] => [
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
    cell: (task) => <Target task={task} names={names} />,
  },
  { title: "Labels", width: "20%", minor: true, cell: ({ labels }) => <LabelLine labels={labels} section="tasks" /> },
  {
    title: "Time",
    width: "9%",
    minor: true,
    cell: ({ attempts }) => attempts.length > 0 && <Elapsed attempt={attempts.at(-1) as Task["attempts"][number]} />,
  },
  {
    title: "Submitted",
    width: "12%",
    cell: ({ created_at, submitter }) => (
      <>
        <Ago time={created_at} />
        <div class="detail">
          by <Ref id={submitter} names={names} />
        </div>
      </>
    ),
  },
];

export function TaskTable({ tasks, names = {} }: { tasks: Task[]; names?: Names | undefined }): VNode {
  return <Table name="tasks" rows={tasks} columns={columnsWith(names)} idOf={({ task_id }) => task_id} />;
}

export function NoTasks(): VNode {
  const text = "A task runs an action, such as flashing or testing, on a device. Start one here or with `muster run`.";
  return <Empty icon="task" title="No tasks yet" text={text} />;
}

export function TasksPage(): VNode {
  const list = useList((paging, { selector, state, host, device }) => {
    const states = state ? [state as TaskState] : undefined;
    return call("tasks/list", { ...paging, selector, states, host_id: host, device_id: device, history: false });
  });
  const names = list.value?.names;
  return (
    <>
      <PageHeading title="Tasks" summary="What runs, what waits, and what has finished.">
        <RunTaskButton primary />
      </PageHeading>
      <PagedList
        list={list}
        newestFirst
        filters={
          <Filters hint="Search by action, id, label, device, host or key" states={Object.keys(stateTones.task)} />
        }
        count={countNewest("task", "tasks")}
        scopes={["host", "device"].map((name) => <Scope key={name} name={name} names={names} />)}
        table={({ items }) => <TaskTable tasks={items} names={names} />}
        empty={<NoTasks />}
      />
    </>
  );
}
