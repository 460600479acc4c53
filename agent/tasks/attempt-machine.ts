import { assign, fromPromise, setup } from "xstate";
import { Failure, reportUnexpected, verdictOf } from "../actions/verdict.ts";
import type { JournalEntries, Verdict } from "../workspace/journal.ts";

/**
 * The steps of an attempt. One that is told to stop still settles only when its programs are dead, so no state is left
 * while one of its processes runs.
 */
export interface Steps {
  /** Takes the lease by renewing it. Resolves with whether this host got it. */
  acceptOffer(): Promise<boolean>;
  /** Gets the device, checks the parameters and fetches the files. */
  prepare(): Promise<void>;
  /** Gets the device again, for an attempt that an earlier agent began. */
  resume(): Promise<void>;
  before(): Promise<void>;
  act(): Promise<unknown>;
  after(verdict: Verdict): Promise<void>;
  checkHealth(): Promise<void>;
  /** Ends what the programs have left running, and lists the outputs. Rejects if one cannot be ended, or kept. */
  collect(): Promise<void>;
  /** Resolves with the final verdict, which says whether the host is to blame for the error that caused it. */
  judge(verdict: Verdict, error: unknown): Promise<Verdict>;
  release(verdict: Verdict): Promise<void>;
  /** Resolves once the server has the verdict, after which the device can take other work. */
  report(verdict: Verdict): Promise<void>;
  /** Resolves once the server has the log and the files, or will never take them. */
  upload(verdict: Verdict): Promise<void>;
}

interface Context {
  steps: Steps;
  /** The journal, if an earlier agent began this attempt. */
  earlier: JournalEntries | undefined;
  verdict: Verdict;
  /** What caused the verdict, if that is a failure. */
  error?: unknown;
}

const INTERRUPTED = verdictOf(new Failure("interrupted", "The agent was killed, or its host went down."));

const step = (name: keyof Steps) =>
  ({ src: "step", input: ({ context }: { context: Context }) => ({ name, context }) }) as const;
const failTo = (target: string) => ({ target, actions: "fail" }) as const;
const goOnTo = (target: string) => ({ target, actions: "reportUnexpected" }) as const;
/** The first failure is the one that explains the attempt, so a later one only fails an attempt that had succeeded. */
const keepFirstFailure = (target: string) => [{ guard: "succeeded", ...failTo(target) } as const, goOnTo(target)];
/** A reservation that is released ends as cancelled, so the server has to know if its cleanup failed. */
const noteIfCancelled = { guard: "cancelled", target: "checking", actions: "noteCleanupFailure" } as const;

/** The states of one attempt. If it ends unsettled, its folder is kept for the next agent to deliver. */
export const attemptMachine = setup({
  types: {} as { input: Omit<Context, "verdict">; context: Context; output: { settled: boolean } },
  actors: {
    step: fromPromise<unknown, { name: keyof Steps; context: Context }>(({ input: { name, context } }) =>
      context.steps[name](context.verdict, context.error),
    ),
  },
  actions: {
    succeed: assign({
      verdict: ({ event }) => ({ outcome: "succeeded" as const, exit_code: 0, output: event.output }),
    }),
    noteCleanupFailure: assign({
      verdict: ({ event }) => ({ ...verdictOf(event.error), outcome: "cancelled" as const }),
      error: ({ event }) => event.error,
    }),
    reportUnexpected: ({ event }) => reportUnexpected(event.error),
    fail: assign({ verdict: ({ event }) => verdictOf(event.error), error: ({ event }) => event.error }),
    takeVerdict: assign({ verdict: ({ event }) => event.output as Verdict }),
  },
  guards: {
    isNew: ({ context }) => !context.earlier,
    needsCleanup: ({ context: { earlier } }) => earlier?.began === true && !earlier.result,
    leased: ({ event }) => event.output === true,
    cancelled: ({ context }) => context.verdict.outcome === "cancelled",
    succeeded: ({ context }) => context.verdict.outcome === "succeeded",
  },
}).createMachine({
  id: "attempt",
  context: ({ input }) => ({ ...input, verdict: input.earlier?.result ?? input.earlier?.verdict ?? INTERRUPTED }),
  output: ({ event }) => ({ settled: event.output === true }),
  initial: "starting",
  states: {
    starting: {
      always: [
        { guard: "isNew", target: "offered" },
        { guard: "needsCleanup", target: "resuming" },
        { target: "reporting" },
      ],
    },
    offered: {
      invoke: {
        ...step("acceptOffer"),
        onDone: [{ guard: "leased", target: "preparing" }, { target: "settled" }],
        onError: failTo("judging"),
      },
    },
    resuming: { invoke: { ...step("resume"), onDone: "after", onError: goOnTo("releasing") } },
    preparing: { invoke: { ...step("prepare"), onDone: "before", onError: failTo("judging") } },
    before: { invoke: { ...step("before"), onDone: "acting", onError: failTo("after") } },
    acting: { invoke: { ...step("act"), onDone: { target: "after", actions: "succeed" }, onError: failTo("after") } },
    after: {
      invoke: { ...step("after"), onDone: "checking", onError: [noteIfCancelled, ...keepFirstFailure("checking")] },
    },
    checking: { invoke: { ...step("checkHealth"), onDone: "collecting", onError: goOnTo("collecting") } },
    collecting: { invoke: { ...step("collect"), onDone: "judging", onError: keepFirstFailure("judging") } },
    judging: {
      invoke: {
        ...step("judge"),
        onDone: { target: "releasing", actions: "takeVerdict" },
        onError: goOnTo("releasing"),
      },
    },
    releasing: { invoke: { ...step("release"), onDone: "reporting", onError: goOnTo("reporting") } },
    reporting: { invoke: { ...step("report"), onDone: "uploading", onError: goOnTo("deferred") } },
    uploading: { invoke: { ...step("upload"), onDone: "settled", onError: goOnTo("deferred") } },
    settled: { type: "final", output: true },
    deferred: { type: "final", output: false },
  },
});
