import { z } from "zod";
import type { Operations } from "../../schemas/operations/define.ts";
import { type OperationName, operations, type ResultOf, type ValidRequest } from "../../schemas/operations/index.ts";
import type { Scope } from "../../schemas/protocol/topics.ts";

/** A handler for each of a scope's operations. `Caller` is who is asking. */
export type Handlers<S extends Scope, Caller> = {
  [N in OperationName<S>]: (request: ValidRequest<S, N>, caller: Caller) => ResultOf<S, N> | Promise<ResultOf<S, N>>;
};

export interface Route<Caller> {
  readonly request: z.ZodType;
  handle(request: unknown, caller: Caller): unknown;
  /** Later requests on the connection wait until this one has finished. Otherwise they only start after it. */
  exclusive: boolean;
}

export type Routes<Caller> = Map<string, Route<Caller>>;

/** Whether a valid request has a `wait_ms`. Such a request can safely be dropped and sent again. */
export function isLongPoll(request: unknown): boolean {
  return Boolean((request as { wait_ms?: number }).wait_ms);
}

export function routesFor<S extends Scope, Caller>(
  scope: S,
  handlers: Handlers<S, Caller>,
  exclusive: OperationName<S>[] = [],
): Routes<Caller> {
  const definitions: Operations = operations[scope];
  return new Map(
    Object.entries(definitions).map(([name, { request }]) => {
      const operation = name as OperationName<S>;
      const handle = handlers[operation] as Route<Caller>["handle"];
      let compiled: z.ZodType | undefined;
      const route = {
        // Compiling every schema at once would slow the server's start.
        get request(): z.ZodType {
          compiled ??= z.compile(request);
          return compiled;
        },
        handle,
        exclusive: exclusive.includes(operation),
      };
      return [name, route];
    }),
  );
}
