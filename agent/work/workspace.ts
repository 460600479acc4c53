import { execFile } from "node:child_process";
import { mkdirSync } from "node:fs";
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { Journal } from "./journal.ts";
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

  /** The journal goes first, so that a half-removed folder is never taken for an attempt. */
  async remove(): Promise<void> {
    this.spool.close();
    await rm(this.journal.path, { force: true }).catch(() => {});
    const removeAll = (): Promise<void> => rm(this.#folder, { recursive: true, force: true });
    await removeAll().catch(async () => {
      // Some tools leave folders that even their owner cannot empty.
      await promisify(execFile)("chmod", ["-R", "u+rwX", this.#folder]).catch(() => {});
      await removeAll();
    });
  }
}
