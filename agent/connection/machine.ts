import { assign, fromCallback, fromPromise, setup } from "xstate";
import { MusterError } from "../../schemas/errors.ts";
import type { ConnectedServer } from "./dialer.ts";
import { isWorthRetrying } from "./failures.ts";

/** The machine's side effects and its backoff, which tests replace. */
export interface ConnectionEffects {
  needsJoin(): boolean;
  join(signal: AbortSignal): Promise<void>;
  connect(signal: AbortSignal): Promise<ConnectedServer>;
  /** Starts all the work that needs a connection, and returns a function that stops it. */
  serve(server: ConnectedServer, report: (event: ConnectionEvent) => void): () => void;
  reportFailure(error: unknown): void;
  backoffMs(failures: number): number;
}

export type ConnectionEvent =
  /** The server has this host's devices and a heartbeat. */
  { type: "synced" } | { type: "lost"; error: unknown };

interface Context {
  effects: ConnectionEffects;
  /** Consecutive failures since the host was last online. */
  failures: number;
  error?: unknown;
  server?: ConnectedServer;
}

const failed = { target: "failed", actions: { type: "recordFailure" } } as const;

/** The agent's connection, from first join to revocation. Its output is the error that ended it. */
export const connectionMachine = setup({
  types: {} as { input: ConnectionEffects; context: Context; events: ConnectionEvent; output: { error: unknown } },
  actors: {
    join: fromPromise<void, Context>(({ input, signal }) => input.effects.join(signal)),
    connect: fromPromise<ConnectedServer, Context>(({ input, signal }) => input.effects.connect(signal)),
    serve: fromCallback<ConnectionEvent, Context>(({ input: { effects, server }, sendBack }) =>
      effects.serve(server as ConnectedServer, sendBack),
    ),
  },
  actions: {
    recordFailure: assign(({ context, event }) => ({
      error: "error" in event ? event.error : undefined,
      failures: context.failures + 1,
      server: undefined,
    })),
    forgetFailures: assign({ failures: 0, error: undefined }),
    reportFailure: ({ context }) => context.effects.reportFailure(context.error),
  },
  guards: {
    needsJoin: ({ context }) => context.effects.needsJoin(),
    worthRetrying: ({ context }) => isWorthRetrying(context.error),
  },
  delays: {
    // Jitter is added to any wait that the server asks for, so that refused hosts do not all return at once.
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
        onDone: { target: "connected", actions: assign({ server: ({ event }) => event.output }) },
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
    waiting: { entry: "reportFailure", after: { backoff: "starting" } },
    ended: { type: "final" },
  },
});
