import type { OutputFile, UploadProgress } from "../../schemas/entities/task.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { RequestOf } from "../../schemas/operations/index.ts";
import { within } from "../../system/async.ts";
import { messageFor } from "../actions/verdict.ts";
import { hasCode } from "../connection/server-link.ts";
import type { AttemptInfo, Verdict } from "../workspace/journal.ts";
import type { Output } from "../workspace/outputs.ts";
import type { Workspace } from "../workspace/workspace.ts";
import type { FileTransfers } from "./file-transfers.ts";
import { LogShipper } from "./log-shipper.ts";
import type { WorkContext } from "./work-context.ts";

/** Uploads that finish within this time are sent with the verdict, which saves a write and readers' waiting. */
const UPLOAD_WAIT_MS = 500;
/** The verdict lists the outputs still to be uploaded, unless hashing them takes longer than this. */
const DIGESTS_MS = 2000;
const PROGRESS_MS = 1000;
/** A cancelled task's log has this long to arrive whole. Then only its end is sent. */
const BACKLOG_MS = 2000;

type Report = Omit<RequestOf<"host", "result">, "task_id" | "lease_id">;

/** Gets an attempt's log, verdict and outputs to the server. The verdict does not wait for the other two. */
export class ResultDelivery {
  readonly #work: WorkContext;
  readonly #info: AttemptInfo;
  readonly #workspace: Workspace;
  readonly #transfers: FileTransfers;
  readonly #shipper: LogShipper;
  #outputs: Output[] = [];
  /** Set if the verdict was sent before the uploads finished. */
  #uploads: Promise<{ files?: OutputFile[]; upload_error?: string }> | undefined;

  constructor(work: WorkContext, info: AttemptInfo, workspace: Workspace, transfers: FileTransfers) {
    this.#work = work;
    this.#info = info;
    this.#workspace = workspace;
    this.#transfers = transfers;
    this.#shipper = new LogShipper(workspace.spool, work, info);
    workspace.spool.onGrowth = (source) => this.#shipper.flushInBackground(source);
  }

  /** For a cancelled task: shortens its unsent log, and lets other tasks' transfers go first. */
  deprioritize(): void {
    this.#shipper.skipBacklogAfter(BACKLOG_MS);
    this.#transfers.deprioritize();
  }

  /** Starts the uploads. Resolves once the server has the verdict. */
  async report(verdict: Verdict, outputs: Output[]): Promise<void> {
    this.#outputs = outputs;
    const uploads = this.#transfers.sendOutputs(outputs, this.#work.exiting).then(async ({ files, failure }) => {
      await this.#shipper.flush();
      const problem = failure ?? this.#shipper.failure;
      return { files: files.length > 0 ? files : undefined, upload_error: problem && messageFor(problem) };
    });
    // Uploads that reject are left to the next agent, and must not hold back the verdict.
    const settled = await within(UPLOAD_WAIT_MS, uploads);
    if (settled && (await Promise.allSettled([uploads]))[0].status === "fulfilled")
      await this.#send({ ...verdict, ...(await uploads) });
    else {
      this.#uploads = uploads;
      const described = this.#transfers.describe(outputs);
      const files = outputs.length > 0 && (await within(DIGESTS_MS, described)) ? await described : undefined;
      await this.#send({ ...verdict, files, uploading: this.#progress });
    }
  }

  /** Resolves once the server has the log and the outputs, or will never take them. */
  async finishUploads({ outcome }: Verdict): Promise<void> {
    if (!this.#uploads) return;
    const everyMs = Math.min(PROGRESS_MS, this.#info.lease_ms / 4);
    while (!(await within(everyMs, this.#uploads))) await this.#send({ outcome, uploading: this.#progress });
    await this.#send({ outcome, ...(await this.#uploads) });
  }

  get #progress(): UploadProgress {
    return {
      sent_bytes: this.#shipper.stored + this.#transfers.sentBytes,
      total_bytes: this.#outputs.reduce((sum, { size }) => sum + size, this.#workspace.spool.length),
    };
  }

  async #send(report: Report): Promise<void> {
    const { serverLink, exiting, log } = this.#work;
    const { task_id, lease_id } = this.#info;
    try {
      const { cancel } = await serverLink.request("result", { task_id, lease_id, ...report }, exiting);
      if (cancel) this.deprioritize();
    } catch (error) {
      if (!(error instanceof MusterError)) throw error;
      if (!hasCode(error, "lease_lost", "not_found"))
        log.error(`The result of ${task_id} was refused. ${error.message}`);
    }
  }
}
