import { z } from "zod";
import { id } from "../fields.ts";
import { device, deviceState, historyEntry, host, hostState } from "./fleet.ts";
import { task, taskState } from "./task.ts";

export const entityKind = z.enum(["host", "device", "task"]);

export const machineKind = z.enum([...entityKind.options, "reservation", "group"]);

/** A state machine, laid out for drawing. Its regions run side by side; a task's machine has just one. */
export const statechart = z.object({
  kind: machineKind,
  regions: z.array(
    z.object({
      name: z.string(),
      initial: z.string(),
      states: z.array(z.object({ name: z.string(), final: z.boolean() })),
      transitions: z.array(
        z.object({ from: z.string(), to: z.string(), event: z.string(), guard: z.string().nullable() }),
      ),
    }),
  ),
  definition: z.record(z.string(), z.unknown()).describe("The XState definition, which Stately's editor imports."),
});

export const timelineEntry = historyEntry.extend({
  subject: id.describe("The host, device or task that it happened to."),
  others: z.array(id).optional().describe("The host's other devices that the same happened to at that time."),
});

export const inspection = z.object({
  kind: entityKind,
  id,
  host: host.optional(),
  device: device.optional(),
  task: task.optional(),
  machine: machineKind.describe("Its state machine. A reservation is a task with a machine of its own."),
  states: z.array(z.string()).describe("The current state of each region."),
  accepts: z.array(z.string()).describe("The events that would change its state now."),
  diagnosis: z.array(z.string()).describe("What blocks it, and how to fix that. Empty if nothing does."),
  timeline: z.array(timelineEntry).describe("Oldest first. The event `gap` marks where entries are missing."),
  names: z
    .record(z.string(), z.string())
    .describe("The names of the keys, hosts and devices in the timeline and diagnosis, by id."),
});

const counts = <State extends z.ZodEnum>(states: State): z.ZodRecord<State, z.ZodInt> => z.record(states, z.int());

/** The worst first. */
export const severity = z.enum(["error", "warning", "notice"]);

export const concern = z.object({
  concern: z.string().describe("Its lasting name, such as `offline_hosts`. Later versions add more."),
  kind: z.enum([...entityKind.options, "server", "key", "certificate"]),
  severity,
  summary: z.string().describe("Such as `4 hosts offline`."),
  filter: z.record(z.string(), z.string()).optional().describe("Finds them all in the dashboard's list of that kind."),
  count: z.int(),
  examples: z.array(z.object({ id, name: z.string(), detail: z.string() })).describe("The first few."),
});

const presence = {
  total: z.int().describe("Those in the fleet: no revoked host, none of its devices, and no retired device."),
  online: z.int().describe("Of `total`."),
  offline: z.int().describe("The active hosts, or enrolled devices, that are offline."),
};

export const fleetStatus = z.object({
  hosts: z.object({ states: counts(hostState), ...presence }),
  devices: z.object({ states: counts(deviceState), ...presence }),
  tasks: z.object({
    states: counts(taskState).describe(
      "Every unfinished task; of finished ones, those among the last 1,000 submitted.",
    ),
  }),
  attention: z.array(concern).describe("Only the concerns that apply."),
});

export type EntityKind = z.infer<typeof entityKind>;
export type MachineKind = z.infer<typeof machineKind>;
export type Statechart = z.infer<typeof statechart>;
export type TimelineEntry = z.infer<typeof timelineEntry>;
export type Inspection = z.infer<typeof inspection>;
export type Concern = z.infer<typeof concern>;
export type FleetStatus = z.infer<typeof fleetStatus>;
