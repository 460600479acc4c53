import { setup } from "xstate";
import { Lifecycle } from "./lifecycle.ts";
import type { ReservationEvent, ReservationStateValue } from "./reservation-machine.ts";

/** A group has no host of its own. `start` locks its devices, and from then on it follows its members. */
export const groupMachine = setup({ types: { events: {} as ReservationEvent } }).createMachine({
  id: "group",
  initial: "queued",
  states: {
    queued: { on: { start: "preparing", cancel: "cancelled", expire: "failed" } },
    preparing: { on: { grant: "held", withdraw: "queued", request_stop: "ending" } },
    held: { on: { request_stop: "ending" } },
    ending: { on: { succeed: "succeeded", fail: "failed", stop: "cancelled", lose: "lost" } },
    succeeded: { type: "final" },
    failed: { type: "final" },
    cancelled: { type: "final" },
    lost: { type: "final" },
  },
});

export const groupLifecycle = new Lifecycle<typeof groupMachine, ReservationStateValue>(groupMachine);
