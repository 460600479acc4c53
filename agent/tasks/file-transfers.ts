import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import type { DownloadFile } from "../../client/files/partial-file.ts";
import type { Transfer } from "../../client/files/transfer.ts";
import type { UploadFile } from "../../client/files/upload.ts";
import type { InputFile, OutputFile } from "../../schemas/entities/task.ts";
import { isRetryable, messageOf, Problem } from "../../schemas/errors.ts";
import type { FileDigest } from "../../schemas/protocol/pieces.ts";
import { Sleeper } from "../../system/async.ts";
import { isProblem, isSystemError, reportUnless } from "../../system/bugs.ts";
import { withHttpEndpoint } from "../connection/http.ts";
import { hasCode, ServerBug } from "../connection/server-link.ts";
import type { Output } from "../workspace/outputs.ts";
import type { Workspace } from "../workspace/workspace.ts";
import type { WorkContext } from "./work-context.ts";

/** After this many failures on a working connection, the task's log gets a notice. */
const FAILURES_BEFORE_WARNING = 3;
const MOST_NOTICES = 20;
/** The rest of a file's name is dropped: it could mean something to a tool. */
const EXTENSION = /(\.tar)?\.[\w+-]{1,32}$/;

/**
 * Downloads one attempt's inputs and uploads its outputs, retrying through any outage. The code that transfers is
 * loaded at first use, so an idle agent does without it.
 */
export class FileTransfers {
  readonly #work: WorkContext;
  readonly #taskId: string;
  readonly #workspace: Workspace;
  /** How much of each output has been sent. */
  readonly #sent = new Map<Output, number>();
  readonly #digests = new Map<Output, Promise<FileDigest>>();
  #warned = false;
  #deprioritized = false;
  readonly #untilDeprioritized = new Sleeper();

  constructor(work: WorkContext, taskId: string, workspace: Workspace) {
    this.#work = work;
    this.#taskId = taskId;
    this.#workspace = workspace;
  }

  get sentBytes(): number {
    return [...this.#sent.values()].reduce((sum, bytes) => sum + bytes, 0);
  }

  /** From now on, outputs are sent only while other tasks have nothing to transfer. */
  deprioritize(): void {
    this.#deprioritized = true;
    this.#untilDeprioritized.wake();
  }

  /** Resolves with the path of each input. */
  async fetchInputs(files: Record<string, InputFile>, signal: AbortSignal): Promise<Map<string, string>> {
    const paths = new Map<string, string>();
    void this.#work.cache.yieldUntil(() => this.#work.background.untilEmpty());
    for (const [name, file] of Object.entries(files)) {
      const path = join(this.#workspace.inDir, name + (EXTENSION.exec(file.filename ?? "")?.[0] ?? ""));
      const download = async (target: DownloadFile): Promise<void> => {
        const { Download } = await import("../../client/files/download.ts");
        await this.#run(new Download([target], { taskId: this.#taskId, signal }), signal);
      };
      try {
        await mkdir(this.#workspace.inDir, { recursive: true });
        await this.#work.urgentTransfers.track(this.#work.cache.provide(file, path, download, signal));
      } catch (error) {
        signal.throwIfAborted();
        reportUnless(error, isProblem, isSystemError);
        throw new Problem(`The host could not fetch the file ${name}. ${messageOf(error)}`, { cause: error });
      }
      paths.set(name, path);
    }
    return paths;
  }

  /** The path and digest of each output, before it is uploaded. Those that cannot be read are left out. */
  async describe(outputs: Output[]): Promise<OutputFile[]> {
    const files: OutputFile[] = [];
    for (const output of outputs) {
      const [digest] = await Promise.allSettled([this.#digest(output)]);
      if (digest.status === "fulfilled") files.push({ path: output.path, ...digest.value });
    }
    return files;
  }

  /** Resolves with the stored files and the first failure. Only a cancelled task gives up on a failing link. */
  async sendOutputs(outputs: Output[], signal: AbortSignal): Promise<{ files: OutputFile[]; failure?: Problem }> {
    const failures = new Map<Output, Problem>();
    const fail = (output: Output, error: unknown): void => {
      signal.throwIfAborted();
      // The attempt's folder is then kept for the next start.
      if (error instanceof ServerBug) throw error;
      reportUnless(error, isProblem, isSystemError);
      const problem = new Problem(`The output ${output.path} could not be stored. ${messageOf(error)}`);
      if (failures.size < MOST_NOTICES) this.#workspace.spool.writeNotice(problem.message);
      failures.set(output, problem);
    };
    const send = async (): Promise<void> => {
      const files = new Map<UploadFile, Output>();
      for (const output of outputs) {
        const digest = await this.#digest(output).catch((error: unknown) => fail(output, error));
        const onProgress = (bytes: number): unknown => this.#sent.set(output, bytes);
        if (digest) files.set({ ...digest, path: output.source, onProgress }, output);
      }
      const bySize = [...files.keys()].sort((a, b) => a.size - b.size);
      await this.#upload(bySize, (file, error) => fail(files.get(file) as Output, error), signal);
    };
    const sent = send();
    if (!this.#deprioritized)
      await this.#work.urgentTransfers.track(Promise.race([sent, this.#untilDeprioritized.sleep()]));
    await sent;
    const files = await this.describe(outputs.filter((output) => !failures.has(output)));
    return { files, failure: [...failures.values()][0] };
  }

  /** If the server or the disk refuses some, each half is tried alone, so that one file does not cost the others. */
  async #upload(
    files: UploadFile[],
    fail: (file: UploadFile, error: unknown) => void,
    signal: AbortSignal,
  ): Promise<void> {
    if (files.length === 0) return;
    const { Upload } = await import("../../client/files/upload.ts");
    const beforeSending = async (): Promise<void> => {
      if (this.#deprioritized) await this.#work.urgentTransfers.untilEmpty();
    };
    const upload = new Upload(files, { taskId: this.#taskId, signal, beforeSending });
    try {
      await this.#run(upload, signal);
    } catch (error) {
      const rest = [...upload.unfinished];
      const ofAll = signal.aborted || error instanceof ServerBug || isRetryable(error) || hasCode(error, "not_found");
      if (ofAll || rest.length === 1) {
        for (const file of rest) fail(file, error);
        return;
      }
      await this.#upload(rest.splice(0, Math.ceil(rest.length / 2)), fail, signal);
      await this.#upload(rest, fail, signal);
    }
  }

  #digest(output: Output): Promise<FileDigest> {
    const digest =
      this.#digests.get(output) ??
      import("../../client/files/digest.ts").then(({ digestFile }) => digestFile(output.source));
    this.#digests.set(output, digest);
    return digest;
  }

  #run(transfer: Transfer, signal: AbortSignal): Promise<void> {
    const { serverLink, store } = this.#work;
    const onFailure = (error: unknown, failures: number): void => {
      if (this.#deprioritized && (this.#warned || failures >= FAILURES_BEFORE_WARNING)) throw error;
      if (this.#warned || failures < FAILURES_BEFORE_WARNING) return;
      this.#warned = true;
      this.#workspace.spool.writeNotice(`A file is held up, and the host keeps trying. ${messageOf(error)}`);
    };
    return transfer.run((attempt) =>
      serverLink.retryUntilAnswered((server) => withHttpEndpoint(server, store, attempt), { signal, onFailure }),
    );
  }
}
