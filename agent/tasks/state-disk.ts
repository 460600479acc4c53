import { accessSync, constants } from "node:fs";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { Logger } from "pino";
import { pause, unlessAborted } from "../../system/async.ts";
import { ignoring, isAbortOf, isSystemError, reportUnless } from "../../system/bugs.ts";
import { diskOf } from "../../system/disk-size.ts";
import { tryIgnoring } from "../../system/try.ts";
import { printableText } from "../discovery/usb-device.ts";
import type { HostStatus } from "../status/host-status.ts";
import type { Workspace } from "../workspace/workspace.ts";

const IDLE_CHECK_MS = 10_000;
const RECOVERY_CHECK_MS = 1000;
/** More than is freed by removing an attempt's folder. */
const PROBE_BYTES = 64 * 1024;
/** With less free than this, only a write can tell: root may use blocks that are not counted as free. */
const DOUBTFUL_BYTES = 1024 * 1024;

const CAUSES: Record<string, string> = {
  ENOSPC: "its disk is full. Free some space there",
  EDQUOT: "its disk quota is used up. Free some space there",
  EROFS: "its disk is read-only. Check the disk for errors, and mount it writable",
  EIO: "its disk gives I/O errors. Check or replace the disk",
};

interface StateDiskOptions {
  stateDir: string;
  status: HostStatus;
  log: Logger;
  stopping: AbortSignal;
  newWorkspace(): Workspace;
  /** Evicts what is only cached. */
  makeRoom(): Promise<void>;
}

/** Watches whether the state folder can be written. While it cannot, the host says so, and takes no work. */
export class StateDisk {
  readonly #options: StateDiskOptions;
  #checking: Promise<void> | undefined;
  /** Set for as long as the folder cannot be written. */
  #recovery: Promise<void> | undefined;

  constructor(options: StateDiskOptions) {
    this.#options = options;
    const timer = setInterval(() => void this.isUsable(), IDLE_CHECK_MS).unref();
    options.stopping.addEventListener("abort", () => clearInterval(timer));
    void this.isUsable();
  }

  /** Cheap while all is well. */
  async isUsable(): Promise<boolean> {
    if (!this.#recovery && !this.#looksFine()) await this.#check();
    return !this.#recovery;
  }

  /** Resolves once the folder can be written, or the agent stops. */
  async untilUsable(): Promise<void> {
    if (!(await this.isUsable())) await this.#recovery;
  }

  /** For a failure that the disk may explain: why the folder cannot be written now, before anything is evicted. */
  async fault(): Promise<string | undefined> {
    const fault = await this.#probe();
    if (fault) await this.#check();
    return fault;
  }

  #looksFine(): boolean {
    const { stateDir } = this.#options;
    const writable = tryIgnoring(isSystemError, () => accessSync(stateDir, constants.W_OK) ?? true) ?? false;
    return writable && (diskOf(stateDir)?.freeBytes ?? Infinity) >= DOUBTFUL_BYTES;
  }

  #check(): Promise<void> {
    this.#checking ??= this.#evictAndProbe()
      .then((fault) => {
        if (fault) this.#recovery ??= this.#recover(fault);
      })
      .finally(() => {
        this.#checking = undefined;
      });
    return this.#checking;
  }

  async #recover(firstFault: string): Promise<void> {
    const { status, log, stopping } = this.#options;
    log.error(`This host takes no work until the state folder can be written. ${firstFault}`);
    try {
      for (let fault: string | undefined = firstFault; fault; ) {
        status.report({ kind: "disk", message: fault, blocks_work: true });
        await pause(RECOVERY_CHECK_MS, stopping);
        fault = await unlessAborted(this.#evictAndProbe(), stopping);
      }
      log.info("The state folder can be written again.");
      status.clear("disk");
      this.#recovery = undefined;
    } catch (error) {
      reportUnless(error, isAbortOf(stopping));
    }
  }

  #evictAndProbe(): Promise<string | undefined> {
    return this.#options.makeRoom().then(() => this.#probe());
  }

  async #probe(): Promise<string | undefined> {
    const workspace = this.#options.newWorkspace();
    try {
      workspace.create();
      await writeFile(join(workspace.workDir, "probe"), Buffer.alloc(PROBE_BYTES));
      return undefined;
    } catch (error) {
      reportUnless(error, isSystemError);
      const { code = "" } = error as NodeJS.ErrnoException;
      const folder = printableText(this.#options.stateDir, 300);
      return `The agent cannot write to ${folder} (${code}): ${CAUSES[code] ?? "make that folder writable"}.`;
    } finally {
      await workspace.remove().catch(ignoring(isSystemError));
    }
  }
}
