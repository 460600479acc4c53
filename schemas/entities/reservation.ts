import { z } from "zod";
import { id, roleName, time } from "../fields.ts";
import { waiting } from "./task.ts";

export const reservationState = z.enum(["waiting", "held", "ending", "ended"]);

const member = z.object({
  role: roleName,
  task_id: id.nullable().describe("The reservation of this role's device. Null until the devices are chosen."),
  device_id: id.nullable(),
  device_name: z.string().nullable(),
});

export const reservation = z.object({
  task_id: id,
  state: reservationState.describe(
    "`waiting` lasts until the host has set the device up. `ending`: the holder is cut off, and the host is cleaning up.",
  ),
  device_id: id.nullable(),
  device_name: z.string().nullable(),
  members: z.array(member).optional().describe("For a group, which has no device of its own: one for each role."),
  group: id.optional().describe("For a member: the group that it begins and ends with."),
  holder: z.object({ key_id: id, name: z.string() }),
  started_at: time.nullable(),
  ends_at: time.nullable().describe("Null until it is held, and if it lasts as long as its client."),
  latest_end: time.optional().describe("When its host's limit ends it, however it is extended."),
  exit_code: z.int().optional().describe("The exit code that its holder gave on release."),
  lab_fault: z.literal(true).optional().describe("The lab ended it, rather than a person, a program or its time."),
  keep_console: z.literal(false).optional().describe("It was made with `keep_console: false`."),
  waiting: waiting.optional().describe("Why it is not held yet, and who holds the matching devices."),
  summary: z.string().describe("Who holds what until when, or how it ended."),
});

export type Reservation = z.infer<typeof reservation>;
export type ReservationState = z.infer<typeof reservationState>;
