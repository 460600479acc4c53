import { appendFileSync, readFileSync } from "node:fs";
import { open } from "node:fs/promises";
import { dirname, join } from "node:path";
import type { Assignment } from "../../schemas/entities/task.ts";
import { Problem } from "../../schemas/errors.ts";
import { isSyntaxError, isSystemError, reportUnless } from "../../system/bugs.ts";
import type { Verdict } from "../actions/result.ts";
import type { LeaseTerms } from "../tasks/lease.ts";
import type { GroupRecord } from "./boot-id.ts";

const FORMAT = 1;

/** An assignment without the task's parameters and files. */
export type AttemptInfo = LeaseTerms & Pick<Assignment, "device_id" | "action" | "attempt" | "reservation">;

/** All that is known of an attempt. */
export interface Entries {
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
  readonly entries: Entries = {};
  readonly path: string;

  constructor(folder: string) {
    this.path = join(folder, "journal.jsonl");
  }

  /** Takes in what is on disk. A line that a crash cut short is passed over. */
  load(): this {
    let text = "";
    try {
      text = readFileSync(this.path, "utf8");
    } catch (error) {
      if (!/^ENO(ENT|TDIR)$/.test((error as NodeJS.ErrnoException).code ?? "")) throw error;
    }
    for (const line of text.split("\n")) {
      const { format, ...entries } = parseLine(line);
      if (format > FORMAT) {
        throw new Problem(`${this.path} was written by a newer Muster. Upgrade the agent, or remove that folder.`);
      }
      Object.assign(this.entries, entries);
    }
    return this;
  }

  /** Once this returns, the entries survive a kill. It throws if the disk refuses them. */
  record(entries: Entries): void {
    Object.assign(this.entries, entries);
    // Each line starts with its break, so that it never joins a torn one.
    appendFileSync(this.path, `\n${JSON.stringify({ format: FORMAT, ...entries })}`, { mode: 0o600 });
  }

  /** For what has already happened, and stays true if the disk is full. */
  note(entries: Entries): void {
    try {
      this.record(entries);
    } catch (error) {
      // This agent carries on from memory, and a later one reports the attempt as interrupted.
      reportUnless(error, isSystemError);
    }
  }

  /** Makes what is recorded survive a power cut too. */
  async sync(): Promise<void> {
    const folders = process.platform === "win32" ? [] : [dirname(this.path), dirname(dirname(this.path))];
    await Promise.all([this.path, ...folders].map(flushFile));
  }
}

function parseLine(line: string): Entries & { format: number } {
  try {
    return { format: FORMAT, ...JSON.parse(line) };
  } catch (error) {
    reportUnless(error, isSyntaxError);
    return { format: FORMAT };
  }
}
