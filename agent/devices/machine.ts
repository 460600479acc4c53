import { assign, type SnapshotFrom, setup, stateIn } from "xstate";
import type { DeviceStatuses } from "../connection/device-reporter.ts";

const DROPS_REMEMBERED = 8;

export type DeviceEvent =
  /** `enumeration` differs whenever the hardware has been plugged in again, even between two scans. */
  | { type: "seen"; enumeration: string; fault: string | undefined }
  | { type: "gone" }
  | { type: "acquire" }
  /** `rebooting`: the work left the board off the bus or in its bootloader, so it may yet come back as something else. */
  | { type: "release"; rebooting: boolean };

interface Context {
  enumeration: string | undefined;
  fault: string | undefined;
  /** How often it has dropped off since it last stayed for a minute. */
  drops: number;
}

/** One device as its agent sees it: whether it is there, and beside that, whether work holds it. */
export const deviceMachine = setup({
  types: { context: {} as Context, events: {} as DeviceEvent },
  actions: {
    recordScan: assign(({ event }) =>
      event.type === "seen" ? { enumeration: event.enumeration, fault: event.fault } : {},
    ),
    countDrop: assign({ drops: ({ context }) => Math.min(context.drops + 1, DROPS_REMEMBERED) }),
    forgetDrops: assign({ drops: 0 }),
  },
  guards: {
    flapping: ({ context }) => context.drops >= 2,
    replugged: ({ context, event }) => event.type === "seen" && event.enumeration !== context.enumeration,
    rebooting: ({ event }) => event.type === "release" && event.rebooting,
  },
  delays: {
    settle: ({ context }) => (context.drops < DROPS_REMEMBERED ? 1000 : 10_000),
    dropsExpire: 60_000,
    reboot: 5000,
  },
}).createMachine({
  id: "device",
  context: { enumeration: undefined, fault: undefined, drops: 0 },
  type: "parallel",
  states: {
    presence: {
      initial: "absent",
      states: {
        absent: {
          after: { dropsExpire: { actions: "forgetDrops" } },
          on: {
            seen: [
              { guard: "flapping", target: "settling", actions: "recordScan" },
              { target: "present", actions: "recordScan" },
            ],
          },
        },
        // A device on a loose cable stays offline until it holds still, so the server hears little of it.
        settling: {
          after: { settle: "present" },
          on: {
            seen: [
              { guard: "replugged", target: "settling", reenter: true, actions: "recordScan" },
              { actions: "recordScan" },
            ],
            gone: "absent",
          },
        },
        present: {
          after: { dropsExpire: { actions: "forgetDrops" } },
          on: {
            seen: { actions: "recordScan" },
            // Resets that work causes say nothing of the cable.
            gone: [{ guard: stateIn({ use: "free" }), target: "absent", actions: "countDrop" }, { target: "absent" }],
          },
        },
      },
    },
    use: {
      initial: "free",
      states: {
        free: { on: { acquire: "held" } },
        held: {
          entry: "forgetDrops",
          on: { release: [{ guard: "rebooting", target: "rebooting" }, { target: "free" }] },
        },
        rebooting: { after: { reboot: "free" }, on: { acquire: "held" } },
      },
    },
  },
});

export type DeviceStatus = Omit<DeviceStatuses[number], "device_id">;

export function statusOf({ value, context }: SnapshotFrom<typeof deviceMachine>): DeviceStatus {
  if (value.use === "held") return { status: "busy" };
  if (value.presence !== "present") return { status: "absent" };
  return context.fault ? { status: "fault", fault: context.fault } : { status: "ready" };
}
