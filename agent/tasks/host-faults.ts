import { messageOf, Problem } from "../../schemas/errors.ts";
import { Failure, messageFor, reportUnexpected } from "../actions/verdict.ts";
import { CannotStart } from "../process/executable.ts";
import type { HostStatus } from "../status/host-status.ts";
import type { AttemptInfo, Verdict } from "../workspace/journal.ts";
import type { StateDisk } from "./state-disk.ts";

/** A fault is shown this long, unless work on the same device shows sooner that it has ended. */
const SHOWN_MS = 15 * 60_000;

/** A serial port's errors, such as EIO, are left out: those may well be the board's. */
const SHORTAGES: Record<string, string> = {
  ENOSPC: "A disk of the host had no room. Free some space, or give the agent a larger --state-dir.",
  EDQUOT: "The agent's disk quota was used up. Free some space, or raise the quota.",
  EFBIG: "A file was too large for the host's file system, or for the agent's limit.",
  EROFS: "A disk of the host was read-only. Check it for errors.",
  EMFILE: "The agent had too many files open. Raise its limit.",
  ENFILE: "The host had too many files open.",
  ENOMEM: "The host was out of memory.",
};

type Kind = "task" | "health";

interface Standing {
  message: string;
  expiry: NodeJS.Timeout;
}

/** A failure that says nothing of the device. Any viewer may read `summary`, so it has only fixed words. */
export class HostFault extends Problem {
  readonly summary: string;

  constructor(message: string, summary: string, options?: ErrorOptions) {
    super(message, options);
    this.summary = summary;
  }
}

export function unwritableState(cause: unknown): HostFault {
  const message = `The host cannot write to its state folder (${messageOf(cause)}). Free some space there, or make it writable.`;
  return new HostFault(message, "The state folder could not be written.", { cause });
}

export function missingAction(action: string): HostFault {
  const message = `The host's config no longer has the action ${action} for this device.`;
  return new HostFault(message, "Its action had just been removed from the config.");
}

/** An attempt that was stopped meanwhile keeps its own cause. */
export function asFailedDownload(cause: unknown): never {
  if (cause instanceof Failure) throw cause;
  reportUnexpected(cause);
  throw new HostFault(messageOf(cause), "Its input files could not be fetched. Run `muster agent doctor`.", { cause });
}

/** Goes by the innermost cause that it knows. */
function summaryOf(error: unknown): string | undefined {
  if (!(error instanceof Error)) return undefined;
  const own = error instanceof HostFault ? error.summary : SHORTAGES[`${(error as NodeJS.ErrnoException).code}`];
  const cannotStart = error instanceof CannotStart && "A program could not be started. The agent's log says why.";
  return summaryOf(error.cause) ?? own ?? (cannotStart || undefined);
}

/** Tells the host's faults from its devices', and reports the host's as its problems. */
export class HostFaults {
  readonly #disk: StateDisk;
  readonly #status: HostStatus;
  /** The standing faults of each kind of problem, by device, oldest first. */
  readonly #standing = { task: new Map<string, Standing>(), health: new Map<string, Standing>() };

  constructor(disk: StateDisk, status: HostStatus) {
    this.#disk = disk;
    this.#status = status;
  }

  /** The failure as a fault of the host, if it is one. Ask before the workspace is removed, which frees space. */
  async explain(error: unknown): Promise<HostFault | undefined> {
    if (error instanceof Failure) return undefined;
    const [summary, diskFault] = [summaryOf(error), await this.#disk.fault()];
    if (summary) return new HostFault(messageOf(error), summary);
    // A hook that meets a full disk shows only an exit code.
    return diskFault ? new HostFault(`${diskFault} ${messageOf(error)}`, diskFault) : undefined;
  }

  /** An attempt's verdict, marked if the host is to blame for `error`, which caused it. */
  async judge(
    { device_id: deviceId, task_id: taskId }: AttemptInfo,
    verdict: Verdict,
    error: unknown,
  ): Promise<Verdict> {
    const fault = verdict.cause === "lab" ? await this.explain(error) : undefined;
    if (fault) {
      this.note("task", deviceId, `The task ${taskId} failed through no fault of its device. ${fault.summary}`);
      return { ...verdict, message: messageFor(fault), host_fault: true };
    }
    if (verdict.outcome === "succeeded" || verdict.cause === "action") this.note("task", deviceId, undefined);
    return verdict;
  }

  has(kind: Kind, deviceId: string): boolean {
    return this.#standing[kind].has(deviceId);
  }

  /** Replaces or ends a device's fault of one kind. The host shows the latest of each kind. */
  note(kind: Kind, deviceId: string, message: string | undefined): void {
    const faults = this.#standing[kind];
    if (!message && !faults.has(deviceId)) return;
    clearTimeout(faults.get(deviceId)?.expiry);
    faults.delete(deviceId);
    const expire = (): void => this.note(kind, deviceId, undefined);
    if (message) faults.set(deviceId, { message, expiry: setTimeout(expire, SHOWN_MS).unref() });
    const latest = [...faults.values()].at(-1);
    if (latest) this.#status.report({ kind, message: latest.message, blocks_work: false });
    else this.#status.clear(kind);
  }
}
