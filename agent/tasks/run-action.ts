import ms from "ms";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { MusterError } from "../../schemas/errors.ts";
import { withTimeLimit } from "../../system/async.ts";
import type { ActionArgs, ActionContext, ActionHandler } from "../actions/action-context.ts";
import { Failure } from "../actions/verdict.ts";
import type { Action } from "../config/device-actions.ts";
import { usesSerial } from "../streams/port-use.ts";
import type { StreamDialer, StreamHandler } from "../streams/stream-dialer.ts";

/** An action that is ready to run. */
export interface PreparedAction {
  action: Action;
  handler: ActionHandler;
  args: ActionArgs;
  context: ActionContext;
}

/** Runs an action within its time limit. Meanwhile the task's owner can reach its consoles, services or port. */
export async function runAction(dialer: StreamDialer, leaseId: string, prepared: PreparedAction): Promise<unknown> {
  const { action, handler, context, args } = prepared;
  const guarded = !action.share_forward && context.sandboxes.isolates;
  const port =
    action.forward &&
    (await (await import("../streams/forwarded-port.ts")).ForwardedPort.claim(action.forward, guarded));
  const onStream: StreamHandler = async (socket, request, ended) => {
    if (request.type === "console" && handler.attachConsole) return handler.attachConsole(socket, request);
    if (request.type === "service" && action.builtin === RESERVE) {
      const { attachService } = await import("../streams/service.ts");
      return attachService(socket, context.device.resolved.spec, request.name, ended);
    }
    if (request.type === "forward" && port) return port.attach(socket, ended);
    throw new MusterError("forbidden", `The action ${action.name} declares no port to forward, in its host's config.`);
  };
  const tooLong = (): Error => new Failure("timeout", `The host allows ${action.name} ${ms(action.timeout ?? 0)}.`);
  const run = (signal: AbortSignal): Promise<unknown> => {
    if (!port) return handler.run(context, { ...args, signal }, action);
    const forwarding = { forward: port.number, listens: guarded ? port : undefined };
    return handler.run(context, { ...args, ...forwarding, signal: AbortSignal.any([signal, port.failed]) }, action);
  };
  try {
    // Only now, so that the board's output while the inputs were fetched counts as before the action.
    await context.lock.sharedPorts?.beginAction(action);
    return await dialer.acceptDuring(leaseId, onStream, () => withTimeLimit(action.timeout, tooLong, args.signal, run));
  } finally {
    if (port) port.release();
    // At once, since a tool may have left another baud rate while the board boots.
    // An action that serves a port may end while a later run has the ports.
    if (!port || usesSerial(action)) await context.lock.sharedPorts?.record();
  }
}
