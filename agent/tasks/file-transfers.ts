import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import pLimit from "p-limit";
import type { FileDigest } from "../../client/files/transfer.ts";
import type { HttpEndpoint } from "../../client/transport/http-endpoint.ts";
import type { InputFile, OutputFile } from "../../schemas/entities/task.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { taskFilePath } from "../../schemas/protocol/http.ts";
import { Sleeper, unlessAborted } from "../../system/async.ts";
import { isProblem, isSystemError, reportUnless } from "../../system/bugs.ts";
import { withHttpEndpoint } from "../connection/http.ts";
import { ServerBug } from "../connection/server-link.ts";
import type { Output } from "../workspace/outputs.ts";
import type { Workspace } from "../workspace/workspace.ts";
import type { WorkContext } from "./work-context.ts";

const UPLOADS_AT_ONCE = 4;
/** After this many failures on a working connection, the task's log gets a notice. */
const FAILURES_BEFORE_WARNING = 3;
/** The rest of a file's name is dropped: it could mean something to a tool. */
const EXTENSION = /(\.tar)?\.[\w+-]{1,32}$/;

/** Loaded at first use, so that an idle agent does not load the HTTP client. */
const loadFiles = (): Promise<typeof import("../../client/files/transfer.ts")> =>
  import("../../client/files/transfer.ts");

/** Downloads one attempt's inputs and uploads its outputs, retrying through any outage. */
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
    for (const [name, file] of Object.entries(files)) {
      const path = join(this.#workspace.inDir, name + (EXTENSION.exec(file.filename ?? "")?.[0] ?? ""));
      const download = async (): Promise<void> => {
        const { downloadFile } = await loadFiles();
        const source = taskFilePath(this.#taskId, file.sha256);
        await this.#retryTransfer((server) => downloadFile(server, source, path, file, { signal }), signal);
      };
      try {
        await mkdir(this.#workspace.inDir, { recursive: true });
        await this.#work.urgentTransfers.track(this.#work.cache.provide(file, path, download, signal));
      } catch (error) {
        signal.throwIfAborted();
        reportUnless(error, isProblem, isSystemError);
        throw new Problem(`The host could not fetch the file ${name}. ${messageOf(error)}`);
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
    const { urgentTransfers } = this.#work;
    const uploads = new Map<string, Promise<void>>();
    const beforeChunk = async (): Promise<void> => {
      if (this.#deprioritized) await unlessAborted(urgentTransfers.untilEmpty(), signal);
    };
    let failure: Problem | undefined;
    const send = async (output: Output): Promise<OutputFile | []> => {
      const { path, source, size } = output;
      try {
        const { uploadFile } = await loadFiles();
        const digest = await this.#digest(output);
        const target = taskFilePath(this.#taskId, digest.sha256);
        const options = { signal, beforeChunk, onProgress: (bytes: number) => this.#sent.set(output, bytes) };
        const upload =
          uploads.get(target) ?? this.#retryTransfer((server) => uploadFile(server, target, source, options), signal);
        uploads.set(target, upload);
        await upload;
        this.#sent.set(output, size);
        return { path, ...digest };
      } catch (error) {
        signal.throwIfAborted();
        // The attempt's folder is then kept for the next start.
        if (error instanceof ServerBug) throw error;
        reportUnless(error, isProblem, isSystemError);
        const problem = new Problem(`The output ${path} could not be stored. ${messageOf(error)}`);
        this.#workspace.spool.writeNotice(problem.message);
        failure ??= problem;
        return [];
      }
    };
    const sent = pLimit(UPLOADS_AT_ONCE).map(outputs, send);
    if (!this.#deprioritized) await urgentTransfers.track(Promise.race([sent, this.#untilDeprioritized.sleep()]));
    return { files: (await sent).flat(), failure };
  }

  #digest(output: Output): Promise<FileDigest> {
    const digest = this.#digests.get(output) ?? loadFiles().then(({ digestFile }) => digestFile(output.source));
    this.#digests.set(output, digest);
    return digest;
  }

  #retryTransfer(transfer: (server: HttpEndpoint) => Promise<void>, signal: AbortSignal): Promise<void> {
    const { serverLink, store } = this.#work;
    return serverLink.retryUntilAnswered((server) => withHttpEndpoint(server, store, transfer), {
      signal,
      onFailure: (error, failures) => {
        if (this.#deprioritized && (this.#warned || failures >= FAILURES_BEFORE_WARNING)) throw error;
        if (this.#warned || failures < FAILURES_BEFORE_WARNING) return;
        this.#warned = true;
        this.#workspace.spool.writeNotice(`A file is held up, and the host keeps trying. ${messageOf(error)}`);
      },
    });
  }
}
