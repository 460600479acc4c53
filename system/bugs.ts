// A bug is an exception that the code did not expect. This file imports nothing of Node's, so the dashboard can use it.
import { messageOf, Problem } from "../schemas/errors.ts";

/** Bugs are told apart by where they were thrown, so only odd stacks could ever fill this many places. */
const MOST_REMEMBERED = 1000;
const FRAME = /^\s+at .*/gm;
const FOREIGN_FRAME = /node:|<anonymous>\)|node_modules[/\\](?!muster[/\\])/;

/** A first report has the stack. A later one only says how often the bug has happened by now. */
export interface BugReport {
  message: string;
  count: number;
  stack?: string;
}

/** Recognises one kind of error that a caller expects. */
export type Expected = (error: unknown) => boolean;

const counts = new Map<string, number>();
let write = ({ message, stack }: BugReport): void => console.error(`muster: ${message}${stack ? `\n${stack}` : ""}`);
let withSource = (frame: string): string => frame;

/** Sends this process's reports somewhere other than standard error. */
export function logBugsWith(log: (report: BugReport) => void): void {
  write = log;
}

/** For bundled code, whose frames do not show which package they are from unless this adds it. */
export function nameSourcesWith(name: (frame: string) => string): void {
  withSource = name;
}

/** Logs a bug with its stack the first time, and in one line the 10th, 100th, 1,000th time and so on. */
export function reportBug(error: unknown): void {
  const stack = ((error instanceof Error && error.stack) || messageOf(error)).replace(FRAME, withSource);
  // The message may hold an id, and the outer frames and even the function's name vary with the caller.
  const frames = stack.match(FRAME) ?? [];
  const origin = frames.find((frame) => !FOREIGN_FRAME.test(frame)) ?? frames[0] ?? stack;
  const key = `${(error as Error | undefined)?.name} ${/[^\s(]+:\d+:\d+/.exec(origin)?.[0] ?? origin}`;
  const count = (counts.get(key) ?? 0) + 1;
  if (count === 1 && counts.size >= MOST_REMEMBERED) counts.clear();
  counts.set(key, count);
  const summary = stack.split("\n", 1)[0];
  if (count === 1) write({ message: "Muster hit a bug. Please report it, with this stack.", count, stack });
  else if (/^10+$/.test(`${count}`)) write({ message: `A bug has now happened ${count} times: ${summary}`, count });
}

/** For a `catch` block that carries on whatever the error was. */
export function reportUnless(error: unknown, ...expected: Expected[]): undefined {
  if (!expected.some((matches) => matches(error))) reportBug(error);
}

/** The same for a promise: `.catch(ignoring(isAbort))`. */
export function ignoring(...expected: Expected[]): (error: unknown) => undefined {
  return (error) => reportUnless(error, ...expected);
}

/** Resolves once the work has ended, either way. Only for work whose outcome another caller gets. */
export async function settled(work: Promise<unknown> | undefined): Promise<void> {
  await Promise.allSettled([work]);
}

/** Calls every listener. One that throws or rejects is reported, and affects neither the others nor the caller. */
export function notifyAll<Args extends unknown[]>(
  listeners: Iterable<(...args: Args) => unknown>,
  ...args: Args
): void {
  for (const listener of listeners) {
    try {
      const outcome = listener(...args);
      if (outcome instanceof Promise) outcome.catch(reportBug);
    } catch (error) {
      reportBug(error);
    }
  }
}

/** An expected failure, with a message for a person. Every refusal or outage on the wire is one. */
export const isProblem: Expected = (error) => error instanceof Problem;

/** What `sleep`, `once` and `fetch` reject with when their signal aborts, and the reason of `AbortSignal.timeout`. */
export const isAbort: Expected = (error) => error instanceof Error && /^(Abort|Timeout)Error$/.test(error.name);

/** Like `isAbort`, for work that rejects with the signal's own reason. */
export function isAbortOf(signal: AbortSignal): Expected {
  return (error) => signal.aborted && (error === signal.reason || isAbort(error));
}

/** The operating system refused a call on a file, socket or process. Node's own `ERR_…` codes are not among these. */
export const isSystemError: Expected = (error) =>
  error instanceof Error && ("syscall" in error || /^E[A-Z\d]+$/.test(`${(error as { code?: unknown }).code}`));

/** From `JSON.parse` or `new RegExp`. Its message quotes the text, so always expect it where that may be a secret. */
export const isSyntaxError: Expected = (error) => error instanceof SyntaxError;

/** For a library that reports its failures as plain errors: all but those which JavaScript throws at faulty code. */
export const isLibraryError: Expected = (error) =>
  error instanceof Error && ![TypeError, ReferenceError, RangeError].some((kind) => error instanceof kind);
