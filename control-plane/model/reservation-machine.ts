import { setup } from "xstate";
import type { TaskState } from "../../schemas/entities/task.ts";
import { Lifecycle } from "./lifecycle.ts";
import type { TaskEvent } from "./task-machine.ts";

export type ReservationEvent = TaskEvent | { type: "grant" };
export type ReservationStateValue = Exclude<TaskState, "running"> | "preparing" | "held" | "ending";

/** How the host's result, or its silence, ends a reservation. It is never tried again. */
const ENDINGS = { succeed: "succeeded", fail: "failed", fault: "failed", stop: "cancelled", lose: "lost" } as const;

/** The holder can use the device only in `held`. The host runs its hooks in `preparing` and `ending`. */
export const reservationMachine = setup({ types: { events: {} as ReservationEvent } }).createMachine({
  id: "reservation",
  initial: "queued",
  states: {
    queued: { on: { offer: "offered", cancel: "cancelled", expire: "failed" } },
    offered: { on: { start: "preparing", withdraw: "queued", cancel: "cancelled", expire: "failed" } },
    preparing: { on: { grant: "held", request_stop: "ending", ...ENDINGS } },
    held: { on: { request_stop: "ending", ...ENDINGS } },
    ending: { on: ENDINGS },
    succeeded: { type: "final" },
    failed: { type: "final" },
    cancelled: { type: "final" },
    lost: { type: "final" },
  },
});

export const reservationLifecycle = new Lifecycle<typeof reservationMachine, ReservationStateValue>(reservationMachine);
