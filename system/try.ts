import { type Expected, reportUnless } from "./bugs.ts";

/** Gives undefined if the work throws. An error that is not expected is also reported as a bug. */
export function tryIgnoring<T>(expected: Expected, work: () => T): T | undefined {
  try {
    return work();
  } catch (error) {
    return reportUnless(error, expected);
  }
}

/** Gives undefined if the work throws an error with one of these codes, such as ENOENT. Other errors are rethrown. */
export function tryIgnoringCodes<T>(codes: string[], work: () => T): T | undefined {
  try {
    return work();
  } catch (error) {
    if (codes.includes((error as NodeJS.ErrnoException).code ?? "")) return undefined;
    throw error;
  }
}
