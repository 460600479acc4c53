import { assign, fromCallback, fromPromise, setup } from "xstate";
import { MusterError } from "../../schemas/errors.ts";
import type { Link } from "./dialer.ts";
import { isWorthRetrying } from "./failures.ts";

/** All that the machine does to the world, and how long it waits. */
export interface ConnectionInput {
  needsJoin(): boolean;
  join(signal: AbortSignal): Promise<void>;
  connect(signal: AbortSignal): Promise<Link>;
  /** Starts all the work that needs a link, and returns the way to stop it. */
  serve(link: Link, report: (event: LinkEvent) => void): () => void;
  reportSetback(error: unknown): void;
  backoffMs(failures: number): number;
}

export type LinkEvent =
  /** The server has this host's devices and a heartbeat. */
  { type: "synced" } | { type: "lost"; error: unknown };

interface Context {
  effects: ConnectionInput;
  /** In a row, since the host was last online. */
  failures: number;
  error?: unknown;
  link?: Link;
}

const failed = { target: "failed", actions: { type: "recordFailure" } } as const;

/** The agent's connection, from first join to revocation. Its output is the error that it could not go on after. */
export const connectionMachine = setup({
  types: {} as { input: ConnectionInput; context: Context; events: LinkEvent; output: { error: unknown } },
  actors: {
    join: fromPromise<void, Context>(({ input, signal }) => input.effects.join(signal)),
    connect: fromPromise<Link, Context>(({ input, signal }) => input.effects.connect(signal)),
    serve: fromCallback<LinkEvent, Context>(({ input: { effects, link }, sendBack }) =>
      effects.serve(link as Link, sendBack),
    ),
  },
  actions: {
    recordFailure: assign(({ context, event }) => ({
      error: "error" in event ? event.error : undefined,
      failures: context.failures + 1,
      link: undefined,
    })),
    forgetFailures: assign({ failures: 0, error: undefined }),
    reportSetback: ({ context }) => context.effects.reportSetback(context.error),
  },
  guards: {
    needsJoin: ({ context }) => context.effects.needsJoin(),
    worthRetrying: ({ context }) => isWorthRetrying(context.error),
  },
  delays: {
    // The jitter comes on top of a wait that the server asks for, so that a refused crowd does not return as one.
    backoff: ({ context: { effects, error, failures } }) =>
      ((error instanceof MusterError && error.retryAfterMs) || 0) + effects.backoffMs(failures - 1),
  },
}).createMachine({
  id: "connection",
  context: ({ input }) => ({ effects: input, failures: 0 }),
  output: ({ context }) => ({ error: context.error }),
  initial: "starting",
  states: {
    starting: { always: [{ guard: "needsJoin", target: "joining" }, { target: "connecting" }] },
    joining: { invoke: { src: "join", input: ({ context }) => context, onDone: "connecting", onError: failed } },
    connecting: {
      invoke: {
        src: "connect",
        input: ({ context }) => context,
        onDone: { target: "connected", actions: assign({ link: ({ event }) => event.output }) },
        onError: failed,
      },
    },
    connected: {
      invoke: { src: "serve", input: ({ context }) => context, onError: failed },
      on: { lost: failed },
      initial: "syncing",
      states: { syncing: { on: { synced: "online" } }, online: { entry: "forgetFailures" } },
    },
    failed: { always: [{ guard: "worthRetrying", target: "waiting" }, { target: "ended" }] },
    waiting: { entry: "reportSetback", after: { backoff: "starting" } },
    ended: { type: "final" },
  },
});
