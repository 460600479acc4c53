import { z } from "zod";
import { actionVariant } from "../entities/signature.ts";
import {
  assignment,
  inputFile,
  inputName,
  logPart,
  outputFile,
  reportedCause,
  reportedOutcome,
  sha256,
  task,
  taskState,
  uploadProgress,
  waiting,
} from "../entities/task.ts";
import { RESERVE } from "../entities/work-constants.ts";
import { anyOf, oneOf, requiring } from "../field-rules.ts";
import { boundedMap, id, identifier, jsonObject, jsonValue, labels, name, opaque, printable } from "../fields.ts";
import { limits } from "../limits.ts";
import type { ControllerOperations, Operations } from "./define.ts";
import { namedPage, searchRequest, withHistory } from "./paging.ts";

export const span = z.int().min(1).max(limits.longestTaskMs);
export const leaseSpan = z.int().min(1000).max(limits.longestLeaseMs);
export const waitMs = z.int().min(0).max(limits.longestWaitMs).default(0);
export const selector = z.string().max(limits.selectorLength);
export const oneTask = z.object({ task_id: id });
export const oneLease = oneTask.extend({ lease_id: id });

export const hostTaskOperations = {
  claim: {
    summary: "Ask for work for a device. An assignment is an offer: renew it once before starting.",
    request: z.object({ device_id: id, wait_ms: waitMs }),
    result: z.object({ assignment: assignment.nullable() }),
  },
  renew: {
    summary: "Accept an offer, or extend a lease. Time the lease from when the request was sent.",
    request: oneLease.extend({
      enforces_timeout: z
        .boolean()
        .optional()
        .describe("The host stops the action at its time limit, so the server waits for its cleanup and its result."),
    }),
    result: z.object({ lease_ms: z.int(), cancel: z.boolean() }),
  },
  log: {
    summary: "Append to an attempt's log. Bytes that the server already has are skipped, and a gap stores nothing.",
    request: oneLease.extend({
      offset: z.int().min(0).describe("How many bytes of the log come before these."),
      parts: z.array(logPart).max(limits.logPartsPerRequest),
    }),
    result: z.object({
      offset: z.int().describe("How many bytes the server has. Go on from there."),
      capped: z.boolean().describe("The log is full. Send no more."),
    }),
  },
  result: {
    summary:
      "Report how an attempt ended, which frees its device. A repeat changes no outcome, and is answered like the first.",
    request: oneLease.extend({
      outcome: reportedOutcome,
      cause: reportedCause
        .optional()
        .describe("For a failure; `action` by default. With `cancelled`, `lab` means that the cleanup failed."),
      host_fault: z
        .literal(true)
        .optional()
        .describe("With `lab`: the host was at fault, so it does not count against the device."),
      exit_code: z.int().nullish(),
      message: printable(1, 1024).optional(),
      output: jsonValue(limits.outputBytes).optional(),
      files: z.array(outputFile).max(limits.outputFiles).optional(),
      uploading: uploadProgress
        .optional()
        .describe(
          "Uploads are still running. Repeat the request within each `lease_ms`, and finally without this field.",
        ),
      upload_error: printable(1, 1024).optional().describe("Why a file could not be stored."),
    }),
    result: z.object({
      state: taskState,
      cancel: z.literal(true).optional().describe("The task has since been cancelled, so stop uploading."),
    }),
  },
} as const satisfies Operations;

export const controllerTaskOperations = {
  "tasks/submit": {
    summary: "Queue an action for one device, or for any that matches. Give an idempotency key to make a retry safe.",
    role: "runner",
    request: z
      .object({
        action: identifier.refine((action) => action !== RESERVE, "use `muster reserve`, or reservations/create"),
        reservation: id
          .optional()
          .describe("Run inside this reservation. A device or selector must then fit its device."),
        params: jsonObject(limits.paramsBytes).default({}),
        files: boundedMap(inputName, inputFile, limits.inputFiles).default({}).describe("Uploaded by this key."),
        device_id: id.optional(),
        selector: selector.optional().describe("With no pool named: `pool=default`."),
        priority: z.int().default(0).describe("Higher goes first. At most the key's `max_priority`."),
        labels: labels.default({}).describe("For finding the task again."),
        idempotency_key: opaque(1, 256).optional(),
        max_attempts: z.int().min(1).max(limits.attempts).default(1),
        lease_ms: leaseSpan.default(60_000),
        timeout_ms: span.optional().describe("The longest that one attempt may take."),
        start_within_ms: span.optional().describe("Fail the task if it has not started by then."),
        client_lease_ms: leaseSpan.optional().describe("Cancel the task if `tasks/keepalive` stops for this long."),
        require_match: z
          .boolean()
          .default(false)
          .describe(
            "Refuse the task if no enrolled device could run it, and fail it if the last is removed while it waits.",
          ),
      })
      .apply(requiring({ "Give either device_id or selector.": anyOf("reservation", oneOf("device_id", "selector")) })),
    result: task,
    unrepeatable: (fields) => !("idempotency_key" in fields && fields.idempotency_key),
  },
  "tasks/list": {
    summary: "List tasks, newest first, without their private fields.",
    role: "viewer",
    request: searchRequest.extend({
      selector: selector.optional().describe("It looks at a task's labels, its pool, and the labels that it asks for."),
      history: withHistory,
      host_id: id.optional().describe("Tasks that have run on this host."),
      device_id: id.optional().describe("Tasks that have run on this device."),
      states: z.array(taskState).max(taskState.options.length).optional(),
    }),
    result: namedPage(task),
  },
  "tasks/explain": {
    summary: "Explain why a task would wait, without submitting it. `busy` means that it only has to queue.",
    role: "viewer",
    request: z.object({
      action: identifier,
      device_id: id.optional(),
      selector: selector.optional(),
      inputs: z
        .object({ params: jsonObject(limits.paramsBytes), files: boundedMap(inputName, z.null(), limits.inputFiles) })
        .optional()
        .describe("Fail with `rejected` if a submission of these would. Files are only named, so need no upload."),
    }),
    result: waiting,
  },
  "tasks/actions": {
    summary: "List the actions of a device, or of all that match, with the parameters and files that each takes.",
    role: "viewer",
    request: z.object({ device_id: id.optional(), selector: selector.optional() }),
    result: z.object({ items: z.array(actionVariant) }),
  },
  "tasks/get": { summary: "Read a task.", role: "viewer", request: oneTask, result: task },
  "tasks/resolve": {
    summary: "Find the one task that a prefix means.",
    role: "viewer",
    request: z.object({ reference: name }),
    result: task,
  },
  "tasks/cancel": {
    summary: "End a task. One that runs, even after its lease was lost, is `stopping` until its host has stopped it.",
    role: "runner",
    audited: true,
    request: oneTask,
    result: task,
  },
  "tasks/cancel-matching": {
    summary:
      "Cancel the unfinished tasks and reservations that fit every filter given, newest first. A runner reaches only its own.",
    role: "runner",
    audited: true,
    request: z
      .object({
        selector: selector
          .regex(/\S/, "must not be empty. To match everything, use `pool`")
          .optional()
          .describe("It looks at a task's labels and pool."),
        key_id: id.optional().describe("The key that submitted them."),
        dry_run: z.boolean().default(false).describe("Only count them. The reply's cursor leaves out any newer task."),
        cursor: id.nullish().describe("From the previous reply."),
      })
      .apply(requiring({ "Give selector, key_id or both.": anyOf("selector", "key_id") })),
    result: z.object({
      count: z.int().describe("How many this request cancelled, or would cancel."),
      examples: z.array(task).describe("For a dry run, the newest few."),
      cursor: z.string().nullable().describe("Null once none is left. Until then, repeat the request with it."),
    }),
  },
  "tasks/keepalive": {
    summary: "Renew the client's lease on a task that has `client_lease_ms`.",
    role: "runner",
    request: oneTask,
    result: z.object({ state: taskState }),
  },
  "tasks/logs": {
    summary: "Read a task's log from a cursor. With nothing new, it waits for output or for the task to change.",
    role: "runner",
    request: oneTask.extend({
      cursor: z
        .string()
        .regex(/^\d{1,3}_\d{1,15}$/, "must come from an earlier reply")
        .nullish(),
      wait_ms: waitMs,
      max_bytes: z
        .int()
        .min(1)
        .optional()
        .describe("The most bytes of the log to return. The server returns at most 1 MiB."),
      compress: z.boolean().optional().describe("Allow parts that have an `encoding`."),
      with_task: z.boolean().optional().describe("Add `task` to the reply that is `done`."),
    }),
    result: z.object({
      parts: z.array(logPart),
      cursor: z.string(),
      state: taskState,
      uploading: uploadProgress.optional().describe("An attempt has ended, and its host is still sending."),
      more: z.boolean().optional().describe("The reply was cut short, and more of the log is stored already."),
      done: z.boolean().describe("The task has ended, this is the end of its log, and no more files will come."),
      task: task.optional().describe("The ended task, as `tasks/get` gives it."),
    }),
  },
  "files/keep": {
    summary: "Ask whether this key has uploaded a file already. If so, its retention starts again.",
    role: "runner",
    request: z.object({ sha256 }),
    result: z.object({ stored: z.boolean() }),
  },
} as const satisfies ControllerOperations;
