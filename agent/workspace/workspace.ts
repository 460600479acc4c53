import { execFile } from "node:child_process";
import { mkdirSync } from "node:fs";
import { rm } from "node:fs/promises";
import { dirname, join } from "node:path";
import { promisify } from "node:util";
import { ignoring, isLibraryError, isSystemError } from "../../system/bugs.ts";
import { flushFile, Journal, thisBoot } from "./journal.ts";
import { listOutputs } from "./outputs.ts";
import { Spool } from "./spool.ts";

/** The folder of one attempt or health check: its journal, its log, and the folder that its programs run in. */
export class Workspace {
  readonly journal: Journal;
  readonly spool: Spool;
  readonly workDir: string;
  readonly inDir: string;
  readonly outDir: string;
  readonly #folder: string;

  constructor(folder: string) {
    this.#folder = folder;
    this.journal = new Journal(folder);
    this.spool = new Spool(join(folder, "log"));
    this.workDir = join(folder, "work");
    this.inDir = join(this.workDir, "in");
    this.outDir = join(this.workDir, "out");
  }

  create(): void {
    mkdirSync(this.outDir, { recursive: true, mode: 0o700 });
  }

  /** Syncs a finished attempt's outputs, log and journal to disk, so that they survive a power cut. */
  async flush(): Promise<void> {
    const files = (await listOutputs(this.outDir, () => {})).outputs.map(({ source }) => source);
    const folders = new Set(files.map((file) => dirname(file.toString("latin1"))));
    for (const path of [...files, ...[...folders].map((folder) => Buffer.from(folder, "latin1"))])
      await flushFile(path);
    if (this.spool.length > 0) await flushFile(this.spool.path);
    this.journal.record({ flushed: true });
    await this.journal.sync();
  }

  /** For an attempt that could not be delivered. */
  async keepForNextAgent(): Promise<void> {
    this.spool.close();
    await this.flush().catch(ignoring(isSystemError));
  }

  /** Takes over from an earlier agent, whose journal is loaded. */
  reopen(): void {
    const { entries } = this.journal;
    this.spool.load();
    // After a power cut, the journal may record a success whose outputs are lost, or may have lost `began`.
    if (entries.boot !== thisBoot() && !entries.flushed) {
      Object.assign(entries, { began: true, verdict: undefined, result: undefined });
    }
  }

  /** The journal goes first, so that a half-removed folder is never taken for an attempt. */
  async remove(): Promise<void> {
    this.spool.close();
    await rm(this.journal.path, { force: true }).catch(ignoring(isSystemError));
    const removeAll = (): Promise<void> => rm(this.#folder, { recursive: true, force: true });
    await removeAll().catch(async () => {
      // Some tools leave folders that even their owner cannot empty.
      await promisify(execFile)("chmod", ["-R", "u+rwX", this.#folder]).catch(ignoring(isLibraryError));
      await removeAll();
    });
  }
}
