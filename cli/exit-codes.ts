import { ConnectionRefused, HostRefused, MusterError, Problem } from "../schemas/errors.ts";

export const FAILURE_EXIT_CODE = 1;
export const USAGE_EXIT_CODE = 2;
export const UNAVAILABLE_EXIT_CODE = 3;
/** The agent's unit lists this as a reason not to restart it. */
export const HOST_REFUSED_EXIT_CODE = 4;

/** The command was written wrongly, in a way that the flag parser cannot see. */
export class UsageProblem extends Problem {}

/** Tells a script whether trying again later could help. */
export function exitCodeFor(problem: unknown): number {
  if (problem instanceof UsageProblem) return USAGE_EXIT_CODE;
  if (problem instanceof HostRefused) return HOST_REFUSED_EXIT_CODE;
  const unavailable =
    (problem instanceof MusterError && problem.code === "unavailable") ||
    (problem instanceof ConnectionRefused && problem.reason === "unavailable");
  return unavailable ? UNAVAILABLE_EXIT_CODE : FAILURE_EXIT_CODE;
}
