import { setMaxListeners } from "node:events";
import { join } from "node:path";
import pLimit from "p-limit";
import type { Controller, Device, Job, Task, Waiting } from "../../client/index.ts";
import { uploadAll } from "../../client/tasks/run.ts";
import { RETRY_FOR_MS } from "../../client/transport/retry.ts";
import { Problem } from "../../schemas/errors.ts";
import { DEFAULT_POOL, withinPool } from "../../schemas/selector.ts";
import { CANCELLED_EXIT_CODE, LAB_FAULT_EXIT_CODE } from "../exit-codes.ts";
import { collect } from "../remote/requests.ts";
import { byName, printTable } from "../remote/tables.ts";
import { counted, escapeControls, print, printToStderr, waitingFor } from "../terminal.ts";
import type { RunFlags } from "./flags.ts";
import { awaitDownload, describeFailure, exitCodeOf, isRejection, REJECTED_EXIT_CODE } from "./outcome.ts";
import { outputPrinter } from "./output.ts";
import { checkBeforeUpload } from "./precheck.ts";
import { transferReporter } from "./progress.ts";

const DEFAULT_PARALLEL = 8;

/** What became of one matching device. `--json` prints this, a line each. */
interface Row {
  device_id: string;
  name: string;
  host_id: string;
  /** The task's last state, `skipped` if the action never started there, or `error` if this command failed. */
  state: string;
  cause: string | null;
  exit_code: number;
  message: string;
  task_id?: string;
}

type Outcome = Omit<Row, "device_id" | "name" | "host_id">;

function skipped(cause: string, message: string): Outcome {
  return { state: "skipped", cause, exit_code: LAB_FAULT_EXIT_CODE, message };
}

function unavailable({ reason }: Waiting): Outcome {
  return skipped(reason, reason === "no_match" ? "It does not have this action." : `It cannot take work: ${reason}.`);
}

function outcomeOf(task: Task): Outcome {
  const { state, cause, task_id } = task;
  return { state, cause, exit_code: exitCodeOf(task), message: describeFailure(task), task_id };
}

async function matchesOf(controller: Controller, selector: string): Promise<Device[]> {
  const inPool = withinPool(selector, DEFAULT_POOL);
  const [devices, revoked] = await Promise.all([
    collect(controller.list("devices/list", { selector: inPool })),
    collect(controller.list("hosts/list", { state: "revoked" })),
  ]);
  const revokedIds = new Set(revoked.map(({ host_id }) => host_id));
  const matches = devices.filter(({ state, host_id }) => state !== "retired" && !revokedIds.has(host_id));
  if (matches.length === 0) throw new Problem(`No enrolled device matches ${selector}. See \`muster devices list\`.`);
  return byName(matches);
}

function printSummary(rows: Row[]): void {
  print();
  printTable(rows, {
    DEVICE: ({ device_id }) => device_id,
    NAME: ({ name }) => name,
    RESULT: ({ state }) => state,
    TASK: ({ task_id }) => task_id,
    DETAIL: ({ message }) => message,
  });
  const states = [...new Set(rows.map(({ state }) => state))];
  print(states.map((state) => `${rows.filter((row) => row.state === state).length} ${state}`).join(", "));
}

/** Runs a job once on every match. The exit code is 1 if an action failed, else 125 if any match did not succeed. */
export async function runOnAll(
  controller: Controller,
  job: Job,
  selector: string,
  flags: RunFlags,
  signal: AbortSignal,
): Promise<number> {
  const devices = await matchesOf(controller, selector);
  const reporter = transferReporter();
  // If every device refuses the inputs, nothing is uploaded, and each gets its row.
  const refused = await checkBeforeUpload(controller, { ...job, selector, require_match: false }).then(
    () => false,
    (error: unknown) => isRejection(error) || Promise.reject(error),
  );
  const files = refused
    ? job.files
    : await waitingFor("the inputs to be uploaded", uploadAll(controller, job.files, { ...reporter, signal }));
  setMaxListeners(0, signal);
  let failures = 0;

  async function runOn({ device_id, name }: Device): Promise<Outcome> {
    if (signal.aborted) return skipped("cancelled", "The command was cancelled.");
    if (failures >= (flags.maxFailures ?? Infinity)) return skipped("max_failures", "Too many others had failed.");
    const shouldSkip = ({ reason }: Waiting): boolean => reason === "no_match" || (reason !== "busy" && !flags.wait);
    const waiting = await controller.request(
      "tasks/explain",
      { action: job.action, device_id },
      { retryMs: RETRY_FOR_MS },
    );
    if (shouldSkip(waiting)) return unavailable(waiting);
    if (refused) await checkBeforeUpload(controller, { ...job, device_id });

    const skip = new AbortController();
    const printer = outputPrinter({
      prefix: `${escapeControls(name)} ${device_id.slice(0, 6)} | `,
      keepStdout: flags.json,
    });
    const idempotency_key = job.idempotency_key && `${job.idempotency_key} ${device_id}`;
    const task = await controller.run(
      { ...job, files, device_id, idempotency_key },
      {
        signal: AbortSignal.any([signal, skip.signal]),
        onWaiting: (waiting) =>
          shouldSkip(waiting)
            ? skip.abort(waiting)
            : printToStderr(`muster: Waiting for ${escapeControls(name)}: ${waiting.reason}.`),
        onOutput: printer.write,
        onUploading: transferReporter(`${escapeControls(name)}: `).onUploading,
      },
    );
    printer.end();
    if (skip.signal.aborted && task.attempts.length === 0) return unavailable(skip.signal.reason);
    if (flags.out !== undefined) await awaitDownload(task, controller.download(task, join(flags.out, device_id)));
    return outcomeOf(task);
  }

  printToStderr(`muster: Running on ${counted(devices.length, "device")}.`);
  const rows = await pLimit(flags.parallel ?? DEFAULT_PARALLEL).map(devices, async (device): Promise<Row> => {
    const outcome = await runOn(device).catch((error: unknown): Outcome => {
      if (!(error instanceof Problem) && !signal.aborted) throw error;
      if (isRejection(error))
        return { state: "failed", cause: "rejected", exit_code: REJECTED_EXIT_CODE, message: error.message };
      return { state: "error", cause: null, exit_code: LAB_FAULT_EXIT_CODE, message: (error as Error).message };
    });
    if (outcome.exit_code !== 0 && outcome.state !== "skipped") failures++;
    const row = { device_id: device.device_id, name: device.name, host_id: device.host_id, ...outcome };
    if (flags.json) print(escapeControls(JSON.stringify(row)));
    return row;
  });
  if (!flags.json) printSummary(rows);
  if (signal.aborted) return CANCELLED_EXIT_CODE;
  const codes = rows.map(({ exit_code }) => exit_code).filter((code) => code !== 0);
  if (codes.length === 0) return 0;
  return codes.every((code) => code === LAB_FAULT_EXIT_CODE) ? LAB_FAULT_EXIT_CODE : 1;
}
