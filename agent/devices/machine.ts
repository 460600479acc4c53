import { assign, type SnapshotFrom, setup, stateIn } from "xstate";
import type { DeviceDelay } from "../../schemas/entities/fleet.ts";
import type { DeviceStatuses } from "../connection/device-reporter.ts";

const DROPS_REMEMBERED = 8;

export type DeviceEvent =
  /** `enumeration` differs whenever the hardware has been plugged in again, even between two scans. */
  | { type: "seen"; enumeration: string; fault: string | undefined }
  | { type: "gone" }
  | { type: "acquire" }
  /** `rebooting`: the board was left off the bus or in its bootloader, so it may come back with other USB ids. */
  | { type: "release"; rebooting: boolean }
  /** Its work is held back, from now until `resume`. */
  | { type: "delay"; reason: DeviceDelay }
  | { type: "resume" };

interface Context {
  enumeration: string | undefined;
  fault: string | undefined;
  /** How often it has disconnected since it was last stable for a minute. */
  drops: number;
  /** It has been absent for longer than a reset takes. */
  missing: boolean;
  delay: DeviceDelay | undefined;
}

/** One device on its host, as parallel states: whether it is attached, is in use, and has its work held back. */
export const deviceMachine = setup({
  types: { context: {} as Context, events: {} as DeviceEvent },
  actions: {
    save: assign(({ event }) => (event.type === "seen" ? { enumeration: event.enumeration, fault: event.fault } : {})),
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
    worthReporting: 1000,
  },
}).createMachine({
  id: "device",
  context: { enumeration: undefined, fault: undefined, drops: 0, missing: false, delay: undefined },
  type: "parallel",
  states: {
    presence: {
      initial: "absent",
      states: {
        absent: {
          after: { dropsExpire: { actions: "forgetDrops" }, reboot: { actions: assign({ missing: true }) } },
          exit: assign({ missing: false }),
          on: {
            seen: [
              { guard: "flapping", target: "settling", actions: "save" },
              { target: "present", actions: "save" },
            ],
          },
        },
        // Debounces a loose cable: the device stays offline until it is stable, so the server gets few updates.
        settling: {
          after: { settle: "present" },
          on: {
            seen: [{ guard: "replugged", target: "settling", reenter: true, actions: "save" }, { actions: "save" }],
            gone: "absent",
          },
        },
        present: {
          after: { dropsExpire: { actions: "forgetDrops" } },
          on: {
            seen: { actions: "save" },
            // A reset during a task is no sign of a loose cable, so it is not counted.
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
    // Most health checks end at once, and reporting each would cost the server two writes.
    work: {
      initial: "wanted",
      states: {
        wanted: {
          on: { delay: { target: "justDelayed", actions: assign({ delay: ({ event }) => event.reason }) } },
        },
        justDelayed: { after: { worthReporting: "delayed" }, on: { resume: "wanted" } },
        delayed: { on: { resume: "wanted" } },
      },
    },
  },
});

export type DeviceStatus = Omit<DeviceStatuses[number], "device_id">;

export function statusOf({ value, context }: SnapshotFrom<typeof deviceMachine>): DeviceStatus {
  if (value.use === "held" && context.missing) return { status: "absent", in_use: true };
  const delay = value.work === "delayed" && { delay: context.delay };
  if (value.use === "held") return { status: "busy", ...delay };
  if (value.presence !== "present") return { status: "absent" };
  return context.fault ? { status: "fault", fault: context.fault } : { status: "ready", ...delay };
}
