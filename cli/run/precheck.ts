import type { Controller, Job } from "../../client/index.ts";
import { MusterError } from "../../schemas/errors.ts";

/** Throws what submitting the job would, if it has files. That saves a large upload that nothing could use. */
export async function checkBeforeUpload(controller: Controller, job: Job): Promise<void> {
  const { action, params = {}, files = {}, reservation, device_id, selector } = job;
  // A repeated command follows its task, even if it would be refused by now.
  if (Object.keys(files).length === 0 || job.idempotency_key) return;
  const held = reservation && (await controller.request("reservations/get", { task_id: reservation }));
  if (held && held.state !== "held") return;
  const target = held ? { device_id: held.device_id ?? undefined } : { device_id, selector };
  const inputs = { params, files: Object.fromEntries(Object.keys(files).map((name) => [name, null])) };
  const { reason, message } = await controller.request("tasks/explain", { action, ...target, inputs });
  if (reason === "no_match" && job.require_match) throw new MusterError("not_found", message);
}
