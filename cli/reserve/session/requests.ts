import { z } from "zod";
import type { ReservationInfo } from "../../../client/index.ts";
import { powerCommands } from "../../../schemas/entities/power.ts";
import { Problem } from "../../../schemas/errors.ts";
import { describeFaults } from "../../../schemas/fields.ts";
import { limits } from "../../../schemas/limits.ts";
import { UsageProblem } from "../../exit-codes.ts";

const timeout = z.int().min(0).max(limits.longestLeaseMs);

/** What a session can be asked to do with one of its devices. docs/session.md describes each. */
const deviceRequest = z.discriminatedUnion("do", [
  z.object({
    do: z.literal("run"),
    action: z.string(),
    params: z.record(z.string(), z.json()).default({}),
    files: z.record(z.string(), z.string()).default({}),
    out: z.string().optional(),
    timeout_ms: timeout.optional(),
  }),
  z.object({ do: z.literal("power"), command: z.enum(powerCommands) }),
  z.object({ do: z.literal("write"), base64: z.base64() }),
  z.object({
    do: z.literal("expect"),
    pattern: z.string(),
    regex_flags: z.string().optional(),
    timeout_ms: timeout,
  }),
  z.object({ do: z.literal("service"), name: z.string() }),
  z.object({ do: z.literal(["serial", "console", "clear", "check"]) }),
]);

const request = z.discriminatedUnion("do", [
  deviceRequest,
  z.object({ do: z.literal("cancel"), request: z.int() }),
  z.object({ do: z.literal("end"), exit_code: z.int().min(0).max(255) }),
]);

export const envelope = z.object({ id: z.int(), role: z.string().optional() });

export type DeviceRequest = z.infer<typeof deviceRequest>;
export type RequestTo<Do extends DeviceRequest["do"]> = Extract<DeviceRequest, { do: Do }>;

export function parseRequest(message: unknown): z.infer<typeof request> {
  const { data, error } = request.safeParse(message);
  if (error) throw new UsageProblem(describeFaults(error));
  return data;
}

/** The lab worked, and the board did not do what was expected of it. Any other problem is the lab's or the caller's. */
export class Unexpected extends Problem {}

/** Somebody ended the reservation, or its time ran out, so the program should not reserve again. */
export class Released extends Problem {}

/** Why a reservation is no longer held. */
export function endOf({ lab_fault, summary }: ReservationInfo): Problem {
  return lab_fault ? new Problem(summary) : new Released(summary);
}
