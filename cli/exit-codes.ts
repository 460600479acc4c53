import { HostRefused, isRetryable, MusterError, messageOf, Problem } from "../schemas/errors.ts";
import { printToStderr } from "./terminal.ts";

export const FAILURE_EXIT_CODE = 1;
export const USAGE_EXIT_CODE = 2;
export const UNAVAILABLE_EXIT_CODE = 3;
/** The agent's unit lists this as a reason not to restart it. */
export const HOST_REFUSED_EXIT_CODE = 4;
/** A fault of the lab or of Muster. After a crash, Node's own 1 would read as a failed test. */
export const LAB_FAULT_EXIT_CODE = 125;
export const CANCELLED_EXIT_CODE = 130;

/** The command was written wrongly, in a way that the flag parser cannot see. */
export class UsageProblem extends Problem {}

/** A signal ended the command before it had done its work. */
export class Interrupted extends Problem {}

/** Runs `read`, and reports its failure as a usage error of this flag. */
export async function checkFlag<T>(flag: string, read: () => T | Promise<T>): Promise<T> {
  try {
    return await read();
  } catch (error) {
    throw new UsageProblem(`${flag}: ${messageOf(error)}`);
  }
}

/** The exit code tells a script whether trying again later could help. */
export function exitCodeFor(problem: unknown): number {
  if (problem instanceof UsageProblem) return USAGE_EXIT_CODE;
  if (problem instanceof Interrupted) return CANCELLED_EXIT_CODE;
  if (problem instanceof HostRefused) return HOST_REFUSED_EXIT_CODE;
  const rateLimited = problem instanceof MusterError && problem.code === "rate_limited";
  return isRetryable(problem) && !rateLimited ? UNAVAILABLE_EXIT_CODE : FAILURE_EXIT_CODE;
}

/** Prints why a command that uses a device failed, and returns its exit code. Rethrows bugs and usage errors. */
export function reportLabFault(error: unknown, stop: AbortSignal): number {
  // After a signal, any failure but a refusal by the server is only the signal's effect.
  if (stop.aborted && !(error instanceof MusterError && !isRetryable(error))) {
    if (error instanceof Interrupted) printToStderr(`muster: ${error.message}`);
    return CANCELLED_EXIT_CODE;
  }
  if (!(error instanceof Problem) || error instanceof UsageProblem) throw error;
  printToStderr(`muster: ${error.message}`);
  return LAB_FAULT_EXIT_CODE;
}
