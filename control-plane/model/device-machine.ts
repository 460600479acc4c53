import { setup } from "xstate";
import type { DeviceState } from "../../schemas/entities/fleet.ts";
import { Lifecycle } from "./lifecycle.ts";

export type DeviceEventType =
  "quarantine" | "release" | "retire" | "restore" | "attach" | "fault" | "clear_fault" | "detach" | "lose_host";
export type DeviceStateValue = { admission: DeviceState; presence: "online" | "faulty" | "offline" };

/** Two parallel regions: whether a device may be used, and whether it is attached. Its holder is on the task. */
export const deviceMachine = setup({
  types: { events: {} as { type: DeviceEventType } },
}).createMachine({
  id: "device",
  type: "parallel",
  states: {
    admission: {
      initial: "enrolled",
      states: {
        enrolled: { on: { quarantine: "quarantined", retire: "retired" } },
        quarantined: { on: { release: "enrolled", retire: "retired" } },
        retired: { on: { restore: "enrolled" } },
      },
    },
    presence: {
      initial: "offline",
      states: {
        offline: { on: { attach: "online" } },
        online: { on: { fault: "faulty", detach: "offline", lose_host: "offline" } },
        faulty: { on: { clear_fault: "online", detach: "offline", lose_host: "offline" } },
      },
    },
  },
});

export const deviceLifecycle = new Lifecycle<typeof deviceMachine, DeviceStateValue>(deviceMachine);
