import type { Request } from "../../client/transport/controller-api.ts";
import type { InputFile, Task } from "../../schemas/entities/task.ts";
import { isRetryable, messageOf, Problem } from "../../schemas/errors.ts";
import { call } from "../data/api.ts";
import { reuse, upload } from "../data/files.ts";
import { pageOf } from "../data/router.ts";
import { notify } from "../data/toasts.ts";
import type { FormInputs } from "./task-inputs.ts";

type Job = Omit<Request<"tasks/submit">, "files"> & Pick<FormInputs, "files">;

/** A request that has left cannot be called back, so its task is cancelled, and the user is told how far it got. */
async function withdraw({ task_id, action }: Task): Promise<void> {
  const { attempts, state, ended_at } = await call("tasks/cancel", { task_id }).catch((error: unknown) => {
    throw new Problem(`${action} was submitted as ${task_id}, and could not be cancelled. ${messageOf(error)}`);
  });
  if (attempts.length === 0) return notify(`Cancelled ${task_id} before it started.`);
  const progress = ended_at && state !== "cancelled" ? "had already run" : "had already started, and is being stopped";
  notify(`${action} ${progress}. See ${task_id}.`, "warn");
}

/** Submits one form's task. `earlier` is the task whose files it may use again. */
export class TaskSubmitter {
  readonly #earlier: Task | undefined;
  #last = { request: "", key: "" };

  constructor(earlier: Task | undefined) {
    this.#earlier = earlier;
  }

  /** Goes to the task's page. If the dialog is `closed` first, it leaves no task running. */
  async submit(job: Job, report: (step: string) => void, closed: AbortSignal): Promise<void> {
    const files: Record<string, InputFile> = {};
    for (const [name, file] of Object.entries(job.files)) {
      files[name] = await (file instanceof File
        ? upload(file, report, closed)
        : reuse(this.#earlier?.task_id as string, file, report, closed));
    }
    closed.throwIfAborted();
    report("Submitting");
    // The same request keeps its key, so pressing again after a lost answer cannot run the task twice.
    const request = JSON.stringify({ ...job, files });
    if (this.#last.request !== request) this.#last = { request, key: crypto.randomUUID() };
    const task = await call("tasks/submit", { ...job, files, idempotency_key: this.#last.key }).catch(
      (error: unknown) => {
        if (!isRetryable(error) || (error as { code?: string }).code === "rate_limited") throw error;
        const next = closed.aborted ? "Look for it under Tasks." : "Press Run again: it will not run twice.";
        throw new Problem(`The server did not answer, so ${job.action} may have been submitted. ${next}`);
      },
    );
    if (closed.aborted) await withdraw(task);
    else location.hash = pageOf(task.task_id) as string;
  }
}
