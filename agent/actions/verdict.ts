import { messageOf, Problem } from "../../schemas/errors.ts";
import { isAbort, isProblem, isSystemError, reportUnless } from "../../system/bugs.ts";
import { printableText } from "../discovery/usb-device.ts";
import type { Verdict } from "../workspace/journal.ts";

const MESSAGE_LENGTH = 1024;

type Cause = NonNullable<Verdict["cause"]> | "cancelled";

/** Ends an attempt for a known cause. Any other error is the lab's fault. */
export class Failure extends Problem {
  override name = "Failure";
  override readonly cause: Cause;
  readonly exitCode: number | undefined;

  constructor(cause: Cause, message: string, exitCode?: number) {
    super(message);
    this.cause = cause;
    this.exitCode = exitCode;
  }
}

/** Ends an attempt whose program exited with anything but 0. */
export function requireSuccess(code: number, action: { lab_fault_exit_codes?: number[] | undefined }): void {
  if (code === 0) return;
  if (!action.lab_fault_exit_codes?.includes(code))
    throw new Failure("action", `The action exited with ${code}.`, code);
  throw new Failure("lab", `The action exited with ${code}, which its host's config calls a lab fault.`, code);
}

/** Reports an error as a bug, unless the task, the lab or the connection explains it. */
export function reportUnexpected(error: unknown): void {
  reportUnless(error, isProblem, isSystemError, isAbort);
}

/** An error's message, made printable and short enough for the server. */
export function messageFor(error: unknown): string | undefined {
  return printableText(messageOf(error), MESSAGE_LENGTH) || undefined;
}

export function verdictOf(error: unknown): Verdict {
  reportUnexpected(error);
  const { cause, exitCode } = error instanceof Failure ? error : { cause: "lab" as const, exitCode: undefined };
  const message = messageFor(error);
  return cause === "cancelled"
    ? { outcome: "cancelled", message }
    : { outcome: "failed", cause, message, exit_code: exitCode };
}
