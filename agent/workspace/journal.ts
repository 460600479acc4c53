import { appendFileSync, readFileSync } from "node:fs";
import { open } from "node:fs/promises";
import { dirname, join } from "node:path";
import type { Assignment } from "../../schemas/entities/task.ts";
import { Problem } from "../../schemas/errors.ts";
import type { RequestOf } from "../../schemas/operations/index.ts";
import { isSyntaxError, isSystemError } from "../../system/bugs.ts";
import { textOf } from "../process/reachable-files.ts";
import { tryIgnoring, tryIgnoringCodes } from "../try.ts";

const FORMAT = 1;

/** An assignment without the task's parameters and files. */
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

/** All that is known of an attempt. */
export interface JournalEntries {
  ticket?: AttemptInfo;
  /** The start of the machine in which the attempt was taken. */
  boot?: string;
  /** The device has been touched, so `after` is owed. */
  began?: true;
  /** Of the program that was started last. Only Muster 0.1.0 wrote this. */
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

/** Differs after each restart of the machine, where the system tells. */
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

/** What a later agent needs to finish an attempt: lines of JSON, of which the later outrank the earlier. */
export class Journal {
  readonly entries: JournalEntries = {};
  readonly path: string;

  constructor(folder: string) {
    this.path = join(folder, "journal.jsonl");
  }

  /** Takes in what is on disk. A line that a crash cut short is passed over. */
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
    // Each line starts with its break, so that it never joins a torn one.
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
