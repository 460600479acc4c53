import { z } from "zod";
import { id, printable, time } from "../fields.ts";
import { limits } from "../limits.ts";
import { INPUT_NAME, leadsOut } from "../patterns.ts";
import { historyEntry } from "./fleet.ts";
import { type FailureCause, failureCauses } from "./work-constants.ts";

export const sha256 = z.string().regex(/^[0-9a-f]{64}$/, "must be a SHA-256 in lower-case hex");
export const inputName = z.string().regex(INPUT_NAME, "must be a letter, then letters, digits, _ or -");

/** A path that stays inside whatever folder it is joined to. */
export const relativePath = printable(1, limits.pathLength).refine(
  (path) => !leadsOut(path) && path.split("/").every((part) => part !== "" && part !== "."),
  "must be a relative path with no empty, . or .. part",
);

const size = z.int().min(0).max(limits.fileBytes);

export const inputFile = z.object({
  sha256,
  size,
  filename: relativePath
    .refine((path) => !path.includes("/") && Buffer.byteLength(path) <= 255, "must be a file's name, without a folder")
    .optional()
    .describe("The name that the file had, since many tools go by its extension."),
});
export const outputFile = z.object({ path: relativePath, sha256, size });

export const taskState = z.enum(["queued", "offered", "running", "succeeded", "failed", "cancelled", "lost"]);

/** Why a host says that an attempt failed. */
export const reportedCause = z.enum(["action", "timeout", "rejected", "lab", "interrupted"]);

const failureCause = z.enum(Object.keys(failureCauses) as [FailureCause, ...FailureCause[]]);

export const reportedOutcome = z.enum(["succeeded", "failed", "cancelled"]);

/** Marks what only the submitter and admins can read, and what never goes on a fleet topic. */
const PRIVATE = "Only for the submitter and admins.";
const SHAREABLE = "Only for the submitter and admins, and for runners if the task has `share_logs`.";

const report = {
  exit_code: z.int().nullable(),
  message: z.string().optional().describe(SHAREABLE),
  output: z.unknown().optional().describe(SHAREABLE),
  files: z.array(outputFile).optional().describe(SHAREABLE),
};

export const uploadProgress = z.object({ sent_bytes: z.int().min(0), total_bytes: z.int().min(0) });

export const attempt = z.object({
  attempt: z.int().describe("Counts from 1."),
  host_id: id,
  device_id: id,
  started_at: time,
  ended_at: time.nullable(),
  outcome: z.enum([...reportedOutcome.options, "lost"]).nullable(),
  cause: failureCause.nullable(),
  ...report,
  uploading: uploadProgress.optional().describe("It has ended, and its host is still sending its log and files."),
  upload_error: z.string().optional().describe(`Why some of its log or files never arrived. ${SHAREABLE}`),
  late: z
    .object({ at: time, outcome: reportedOutcome, ...report })
    .optional()
    .describe("A result that arrived after the lease had ended. It changed no outcome."),
});

export const waiting = z.object({
  reason: z.enum([
    "no_match",
    "host_pending",
    "host_draining",
    "host_problem",
    "quarantined",
    "offline",
    "fault",
    "busy",
  ]),
  message: z.string(),
});

export const task = z.object({
  task_id: id,
  state: taskState,
  cause: failureCause.nullable().describe("Why it did not succeed."),
  action: z.string(),
  selector: z.string().nullable(),
  device_id: id.nullable().describe("The device that was asked for, if one was."),
  holds: id
    .nullable()
    .describe("The device that it holds now. An ended task keeps it until its host reports a result."),
  reservation: id.optional().describe("The reservation that it runs inside."),
  hold_until: time.optional().describe("For a reservation with a fixed time: when it ends."),
  roles: z
    .array(
      z.object({ name: z.string(), selector: z.string().optional(), device_id: id.optional(), task_id: id.optional() }),
    )
    .optional()
    .describe(
      "For a reservation of several devices: what each role asks for, and its own reservation once it has one.",
    ),
  group: id.optional().describe("For one role's reservation: the reservation of several devices that it is part of."),
  priority: z.int(),
  labels: z.record(z.string(), z.string()),
  submitter: id,
  share_logs: z.literal(true).optional().describe("The runners of its pools may read its log, consoles and outputs."),
  max_attempts: z.int(),
  lease_ms: z.int(),
  timeout_ms: z.int().nullable(),
  lease_expires_at: time.nullable(),
  stopping: z.boolean().describe("Its host has been told to stop it, and has yet to report."),
  attempts: z.array(attempt),
  waiting: waiting.optional().describe("Why a queued task has not started. Given by `tasks/get` and `tasks/list`."),
  params: z.record(z.string(), z.unknown()).optional().describe(PRIVATE),
  files: z.record(z.string(), inputFile).optional().describe(PRIVATE),
  created_at: time,
  ended_at: time.nullable(),
  revision: z.int(),
  history: z.array(historyEntry),
});

export const assignment = z.object({
  task_id: id,
  attempt: z.int(),
  lease_id: id,
  lease_ms: z.int(),
  device_id: id,
  action: z.string(),
  params: z.record(z.string(), z.unknown()),
  timeout_ms: z.int().nullable(),
  files: z.record(z.string(), inputFile),
  reservation: id.optional().describe("The reservation that it runs inside."),
  by_selector: z
    .literal(true)
    .optional()
    .describe("A selector chose the device, so it must not be faulty or fail a check."),
  quarantined: z.literal(true).optional().describe("The device is quarantined, and this is a recovery action."),
  keep_console: z.boolean().optional().describe("If false, the reservation's consoles must stay out of its log."),
  retryable: z.boolean().describe("The task may run elsewhere if this lease is lost, so stop before it ends."),
});

export const consoleName = z.string().regex(/^[\w-]{1,64}$/, "must be up to 64 letters, digits, _ or -");

export const logPart = z.object({
  stream: z.enum(["stdout", "stderr", "muster"]).describe("`muster` is for messages from the agent or the server."),
  console: consoleName
    .optional()
    .describe("The serial port of a reservation that this `stdout` came from. The default port is `console`."),
  data: z.base64(),
  encoding: z
    .literal("deflate")
    .optional()
    .describe("The bytes are a raw DEFLATE stream. Offsets count inflated bytes."),
});

export type TaskState = z.infer<typeof taskState>;
export type Task = z.infer<typeof task>;
export type Attempt = z.infer<typeof attempt>;
export type Waiting = z.infer<typeof waiting>;
export type Assignment = z.infer<typeof assignment>;
export type InputFile = z.infer<typeof inputFile>;
export type OutputFile = z.infer<typeof outputFile>;
export type UploadProgress = z.infer<typeof uploadProgress>;
export type LogPart = z.infer<typeof logPart>;
