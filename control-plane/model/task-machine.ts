import { setup } from "xstate";
import type { TaskState } from "../../schemas/entities/task.ts";
import { Lifecycle } from "./lifecycle.ts";

export type TaskEvent =
  | { type: "offer" | "withdraw" | "start" | "cancel" | "expire" | "request_stop" | "succeed" | "fail" | "stop" }
  /** The attempt ended through no fault of the action: the lab failed it, or its lease ran out. */
  | { type: "fault" | "lose"; attemptsRemain: boolean };

export type TaskStateValue = TaskState | "stopping";

/** A running task is never cancelled outright: its device is free only once its host has stopped it. */
export const taskMachine = setup({
  types: { events: {} as TaskEvent },
  guards: { attemptsRemain: ({ event }) => "attemptsRemain" in event && event.attemptsRemain },
}).createMachine({
  id: "task",
  initial: "queued",
  states: {
    queued: { on: { offer: "offered", cancel: "cancelled", expire: "failed" } },
    offered: { on: { start: "running", withdraw: "queued", cancel: "cancelled", expire: "failed" } },
    running: {
      on: {
        request_stop: "stopping",
        succeed: "succeeded",
        fail: "failed",
        stop: "cancelled",
        fault: [{ guard: "attemptsRemain", target: "queued" }, { target: "failed" }],
        lose: [{ guard: "attemptsRemain", target: "queued" }, { target: "lost" }],
      },
    },
    stopping: { on: { succeed: "succeeded", fail: "failed", stop: "cancelled", lose: "lost" } },
    succeeded: { type: "final" },
    failed: { type: "final" },
    cancelled: { type: "final" },
    lost: { type: "final" },
  },
});

export const taskLifecycle = new Lifecycle<typeof taskMachine, TaskStateValue>(taskMachine);
