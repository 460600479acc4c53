import { mkdir } from "node:fs/promises";
import { outputsOf } from "../../client/files/outputs.ts";
import type { Controller, Job } from "../../client/index.ts";
import { submitJob, uploadAll } from "../../client/tasks/run.ts";
import { messageOf } from "../../schemas/errors.ts";
import { onAbort } from "../../system/async.ts";
import { Interrupted, reportLabFault, UsageProblem } from "../exit-codes.ts";
import { withController } from "../remote/requests.ts";
import { inOwnPool, reservationFor } from "../remote/targets.ts";
import { stopSignal, withGrace } from "../stop-signal.ts";
import { counted, escapeControls, print, printJson, printToStderr, waitingFor } from "../terminal.ts";
import type { RunFlags } from "./flags.ts";
import { awaitDownload, describeFailure, exitCodeOf, isRejection, REJECTED_EXIT_CODE } from "./outcome.ts";
import { outputPrinter } from "./output.ts";
import { checkBeforeUpload } from "./precheck.ts";
import { transferReporter } from "./progress.ts";
import { runOnAll } from "./run-on-all.ts";

const STILL_STOPPING =
  "Not waiting any longer. `muster tasks list` shows what is still stopping, and `muster tasks download` gets any files.";
const HOW_TO_GIVE_INPUTS =
  "Give parameters with --param NAME=VALUE, files with --file NAME=PATH, and a command after --. `muster devices show` lists what each action takes.";

function jobOf(action: string, argv: string[], flags: RunFlags): Job {
  return {
    action,
    reservation: flags.reservation || undefined,
    params: argv.length > 0 ? { ...flags.param, argv } : flags.param,
    files: flags.file,
    labels: flags.label,
    priority: flags.priority,
    max_attempts: flags.attempts,
    timeout_ms: flags.timeout,
    start_within_ms: flags.startWithin,
    lease_ms: flags.lease,
    client_lease_ms: flags.detach ? undefined : flags.lease,
    idempotency_key: flags.key,
    require_match: !flags.wait,
  };
}

async function runOnOne(controller: Controller, given: Job, flags: RunFlags, signal: AbortSignal): Promise<number> {
  const reporter = transferReporter();
  const uploading = uploadAll(controller, given.files, { ...reporter, signal });
  const job = { ...given, files: await waitingFor("the inputs to be uploaded", uploading) };
  if (flags.detach) {
    const task = await submitJob(controller, job, { ...reporter, signal });
    if (signal.aborted) {
      await controller.request("tasks/cancel", { task_id: task.task_id });
      throw new Interrupted(`Cancelled ${task.task_id}, which had just been submitted.`);
    }
    if (flags.json) printJson(task);
    else print(task.task_id);
    return 0;
  }
  const printer = outputPrinter({ keepStdout: flags.json });
  const task = await controller.run(job, {
    ...reporter,
    signal,
    onSubmitted: ({ task_id }) => printToStderr(`muster: Submitted ${task_id}.`),
    onWaiting: ({ message }) => printToStderr(`muster: Waiting. ${message}`),
    onOutput: printer.write,
  });
  printer.end();
  if (flags.json) printJson(task);
  const device = task.attempts.at(-1)?.device_id;
  printToStderr(
    escapeControls(
      `muster: ${task.task_id} ${task.state}${device ? ` on ${device}` : ""}. ${describeFailure(task)}`,
    ).trim(),
  );
  const count = outputsOf(task).length;
  if (count > 0 && flags.out !== undefined) {
    // A cancelled task's files are still worth having.
    const download = controller.download(task, flags.out, { ...reporter, signal: signal.aborted ? undefined : signal });
    if (await awaitDownload(task, download)) printToStderr(`muster: Saved ${counted(count, "file")} in ${flags.out}`);
  } else if (count > 0) printToStderr(`muster: To get its files: muster tasks download ${task.task_id} --out FOLDER`);
  return exitCodeOf(task);
}

export async function run(action: string, argv: string[], flags: RunFlags): Promise<void> {
  const { on, device: reference, out } = flags;
  // An empty selector matches everything, and is most often a shell variable that was not set.
  if (!on?.trim() && !reference && !flags.reservation)
    throw new UsageProblem("Say where to run it, with --on SELECTOR or --device NAME.");
  if (flags.as !== undefined && !flags.reservation)
    throw new UsageProblem("--as names a role in a reservation. Give --reservation, or set MUSTER_RESERVATION.");
  if (flags.all && flags.reservation)
    throw new UsageProblem("A reservation holds one device, so --all cannot run in it. Unset MUSTER_RESERVATION.");
  if (!flags.all && (flags.parallel ?? flags.maxFailures))
    throw new UsageProblem("--parallel and --max-failures work only with --all. Add it, or leave them out.");
  const job = jobOf(action, argv, flags);
  const signal = stopSignal();
  onAbort(signal, () => printToStderr("muster: Cancelling. Press Ctrl-C again to leave without waiting."));
  try {
    // A folder that cannot be made should stop the command before the work, not after it.
    if (out !== undefined) {
      await mkdir(out, { recursive: true }).catch((cause: unknown) => {
        throw new UsageProblem(`Cannot make ${out} (${messageOf(cause)}). Give --out a folder that you can write to.`);
      });
    }
    process.exitCode = await withController(flags, async (controller) => {
      const selector = on && (await inOwnPool(controller, on));
      if (flags.all) return withGrace(runOnAll(controller, job, selector as string, flags, signal), STILL_STOPPING);
      const device = reference === undefined ? undefined : await controller.request("devices/resolve", { reference });
      const target = { selector, device_id: device?.device_id };
      if (flags.reservation) job.reservation = await reservationFor(controller, flags.reservation, flags.as);
      await checkBeforeUpload(controller, { ...job, ...target });
      return withGrace(runOnOne(controller, { ...job, ...target }, flags, signal), STILL_STOPPING);
    });
  } catch (error) {
    if (isRejection(error)) printToStderr(escapeControls(`muster: ${error.message} ${HOW_TO_GIVE_INPUTS}`));
    process.exitCode = isRejection(error) ? REJECTED_EXIT_CODE : reportLabFault(error, signal);
  }
}
