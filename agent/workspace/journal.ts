import { appendFileSync, readFileSync } from "node:fs";
import { open } from "node:fs/promises";
import { dirname, join } from "node:path";
import type { Assignment } from "../../schemas/entities/task.ts";
import { Problem } from "../../schemas/errors.ts";
import type { RequestOf } from "../../schemas/operations/index.ts";
import { isSyntaxError, isSystemError } from "../../system/bugs.ts";
import { tryIgnoring, tryIgnoringCodes } from "../../system/try.ts";
import { textOf } from "../process/try-read.ts";

const FORMAT = 1;

/** An assignment without the task's parameters, files and time limit. */
export type AttemptInfo = Omit<Assignment, "params" | "files" | "timeout_ms">;

/** How an attempt ended, as `result` takes it. */
export type Verdict = Omit<
  RequestOf<"host", "result">,
  "task_id" | "lease_id" | "files" | "uploading" | "upload_error"
>;

/** A process group, and what tells its leader from a later process with the same number. */
export interface GroupRecord {
  id: number;
  stamp?: string | undefined;
}

/** What is known of an attempt. These keys are stored on disk, so they cannot be renamed. */
export interface JournalEntries {
  /** Which attempt this is. The keys here are stored, so they keep their names. */
  ticket?: AttemptInfo;
  /** The kernel's boot id when the attempt was accepted. */
  boot?: string;
  /** The device has been used, so the `after` hook must run. */
  began?: true;
  /** The process group of the last program started. Only Muster 0.1.0 wrote this. */
  group?: GroupRecord;
  /** How the action ended. */
  verdict?: Verdict;
  /** How the attempt ended, its cleanup included. */
  result?: Verdict;
  /** Why the health check failed. */
  unwell?: string | undefined;
  /** The result, the log and the outputs would all survive a power cut. */
  flushed?: true;
}

let bootId: string | undefined;

/** The kernel's boot id, which changes at each reboot. Empty where the system has none. */
export function thisBoot(): string {
  bootId ??= textOf("/proc/sys/kernel/random/boot_id").trim();
  return bootId;
}

export async function flushFile(path: string | Buffer): Promise<void> {
  const file = await open(path, "r");
  try {
    await file.sync();
  } finally {
    await file.close();
  }
}

/** What a later agent needs to finish an attempt, as lines of JSON. Later lines override earlier ones. */
export class Journal {
  readonly entries: JournalEntries = {};
  readonly path: string;

  constructor(folder: string) {
    this.path = join(folder, "journal.jsonl");
  }

  /** Reads the file, skipping any line that a crash cut short. */
  load(): void {
    const text = tryIgnoringCodes(["ENOENT", "ENOTDIR"], () => readFileSync(this.path, "utf8")) ?? "";
    for (const line of text.split("\n")) {
      const { format = FORMAT, ...entries } = tryIgnoring(isSyntaxError, () => JSON.parse(line)) ?? {};
      if (format > FORMAT) {
        throw new Problem(`${this.path} was written by a newer Muster. Upgrade the agent, or remove that folder.`);
      }
      Object.assign(this.entries, entries);
    }
  }

  /** Once this returns, the entries survive a kill. It throws if the disk refuses them. */
  record(entries: JournalEntries): void {
    Object.assign(this.entries, entries);
    // The newline comes first, so that an entry is never appended to a half-written line.
    appendFileSync(this.path, `\n${JSON.stringify({ format: FORMAT, ...entries })}`, { mode: 0o600 });
  }

  /** Tolerates a full disk: this agent carries on from memory, and a later one reports the attempt as interrupted. */
  tryRecord(entries: JournalEntries): void {
    tryIgnoring(isSystemError, () => this.record(entries));
  }

  /** Makes what is recorded survive a power cut too. */
  async sync(): Promise<void> {
    const folders = process.platform === "win32" ? [] : [dirname(this.path), dirname(dirname(this.path))];
    await Promise.all([this.path, ...folders].map(flushFile));
  }
}
