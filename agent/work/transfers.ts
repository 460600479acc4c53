import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import type { FileServer } from "../../client/files.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { taskFilePath } from "../../schemas/http.ts";
import type { InputFile, OutputFile } from "../../schemas/task.ts";
import type { IdentityStore } from "../identity/store.ts";
import type { InputCache } from "./input-cache.ts";
import { listOutputs } from "./outputs.ts";
import type { Uplink } from "./uplink.ts";
import type { Workspace } from "./workspace.ts";

const UPLOADS_AT_ONCE = 4;
/** A transfer that has failed this often while the server answers otherwise is worth a word in the log. */
const FAILURES_TO_MENTION = 3;
/** The rest of a file's name is dropped: it could mean something to a tool. */
const EXTENSION = /(\.tar)?\.[\w+-]{1,32}$/;

export interface TransferParts {
  uplink: Uplink;
  store: IdentityStore;
  cache: InputCache;
}

/** An idle agent does without the HTTP client. */
const loadFiles = (): Promise<typeof import("../../client/files.ts")> => import("../../client/files.ts");

/** Moves one attempt's files, through any outage. */
export class Transfers {
  readonly #parts: TransferParts;
  readonly #taskId: string;
  readonly #workspace: Workspace;
  #mentioned = false;

  constructor(parts: TransferParts, taskId: string, workspace: Workspace) {
    this.#parts = parts;
    this.#taskId = taskId;
    this.#workspace = workspace;
  }

  /** Resolves with the path of each input. */
  async fetchInputs(files: Record<string, InputFile>, signal: AbortSignal): Promise<Map<string, string>> {
    const paths = new Map<string, string>();
    for (const [name, file] of Object.entries(files)) {
      const path = join(this.#workspace.inDir, name + (EXTENSION.exec(file.filename ?? "")?.[0] ?? ""));
      const download = async (): Promise<void> => {
        const { downloadFile } = await loadFiles();
        const source = taskFilePath(this.#taskId, file.sha256);
        await this.#persist((server) => downloadFile(server, source, path, file, { signal }), signal);
      };
      try {
        await mkdir(this.#workspace.inDir, { recursive: true });
        await this.#parts.cache.provide(file, path, download, signal);
      } catch (error) {
        signal.throwIfAborted();
        throw new Problem(`The host could not fetch the file ${name}. ${messageOf(error)}`);
      }
      paths.set(name, path);
    }
    return paths;
  }

  /** Resolves with the files that are stored, and the first failure. While `hurried`, a transfer is given up soon. */
  async sendOutputs(signal: AbortSignal, hurried: () => boolean): Promise<{ files: OutputFile[]; failure?: Problem }> {
    const { outDir, spool } = this.#workspace;
    const waiting = await listOutputs(outDir, (text) => spool.remark(text));
    const files: OutputFile[] = [];
    const uploads = new Map<string, Promise<void>>();
    let failure: Problem | undefined;
    const sendSome = async (): Promise<void> => {
      for (let path = waiting.shift(); path !== undefined; path = waiting.shift()) {
        const file = join(outDir, path);
        try {
          const { digestFile, uploadFile } = await loadFiles();
          const digest = await digestFile(file);
          const target = taskFilePath(this.#taskId, digest.sha256);
          const upload =
            uploads.get(target) ??
            this.#persist((server) => uploadFile(server, target, file, { signal }), signal, hurried);
          uploads.set(target, upload);
          await upload;
          files.push({ path, ...digest });
        } catch (error) {
          signal.throwIfAborted();
          const problem = new Problem(`The output ${path} could not be stored. ${messageOf(error)}`);
          spool.remark(problem.message);
          failure ??= problem;
        }
      }
    };
    await Promise.all(Array.from({ length: UPLOADS_AT_ONCE }, sendSome));
    return { files: files.sort((a, b) => (a.path < b.path ? -1 : 1)), failure };
  }

  #persist(
    transfer: (server: FileServer) => Promise<void>,
    signal: AbortSignal,
    hurried?: () => boolean,
  ): Promise<void> {
    const { uplink, store } = this.#parts;
    return uplink.persist(
      async ({ url, connection }) => {
        const { http_port: httpPort } = await connection.request("server/info", {});
        const as = (secret: string): Promise<void> => {
          const { host_id, server } = store.current;
          const credential = { id: host_id as string, secret };
          return transfer({ url, httpPort, ca: server.ca as string, credential, abandoned: connection.abandoned });
        };
        const { secret } = store.current;
        await as(secret).catch((error: unknown) => {
          // The secret may have been rotated under the transfer.
          const newest = store.current.next_secret ?? store.current.secret;
          return newest === secret ? Promise.reject(error) : as(newest);
        });
      },
      {
        signal,
        onSetback: (error, failures) => {
          if (hurried?.() && (this.#mentioned || failures >= FAILURES_TO_MENTION)) throw error;
          if (this.#mentioned || failures < FAILURES_TO_MENTION) return;
          this.#mentioned = true;
          this.#workspace.spool.remark(`A file is held up, and the host keeps trying. ${messageOf(error)}`);
        },
      },
    );
  }
}
