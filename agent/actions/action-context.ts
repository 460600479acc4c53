import type { WebSocket } from "ws";
import type { Signature } from "../../schemas/entities/signature.ts";
import { Problem } from "../../schemas/errors.ts";
import type { ConsoleRequest } from "../../schemas/protocol/stream.ts";
import { pause } from "../../system/async.ts";
import type { Action, Hook } from "../config/device-actions.ts";
import type { Device } from "../devices/device.ts";
import type { DeviceLock } from "../devices/device-lock.ts";
import type { LeaseDeadline } from "../process/lease-watchdog.ts";
import type { ListenObserver } from "../process/listen-observer.ts";
import type { Sandboxes } from "../process/sandboxes.ts";
import type { Workspace } from "../workspace/workspace.ts";
import type { PlaceholderValues } from "./build-command.ts";
import type { Params } from "./check-inputs.ts";

/** How long a board that has just been reset may take to come back on the bus. */
const RESET_MS = 3000;
const RETRY_MS = 100;

/** A locked device and a workspace. Whoever creates it releases the lock and closes the sandbox. */
export interface ActionContext {
  deviceId: string;
  device: Device;
  lock: DeviceLock;
  workspace: Workspace;
  sandboxes: Sandboxes;
  configDir: string;
  /** Variables that tell a program which task it runs for. */
  env: Record<string, string>;
}

export interface RunOptions extends Pick<PlaceholderValues, "params" | "files" | "forward"> {
  signal: AbortSignal;
  /** A lease that programs must not outlive. */
  lease?: LeaseDeadline | undefined;
  /** Guards the forwarded port. */
  listens?: ListenObserver | undefined;
}

export interface ActionArgs extends RunOptions {
  params: Params;
  files: Map<string, string>;
}

/** The code behind an action. An attempt calls `setUp`, the `before` hook, `run`, `tearDown` and the `after` hook. */
export interface ActionHandler extends Signature {
  /** Stops the action when its lease is lost. Otherwise only a retryable task is stopped once its action has begun. */
  endsWithLease?: boolean;
  setUp?(before: Hook | undefined, args: ActionArgs): Promise<void>;
  /** Resolves with the task's `output`, and rejects if the action fails. */
  run(context: ActionContext, args: ActionArgs, action: Action): Promise<unknown>;
  /** Serves a console that the task's owner opens during `run`. */
  attachConsole?(socket: WebSocket, request: ConsoleRequest): void;
  tearDown?(): Promise<void>;
}

/** Retries for a few seconds, since a board is off the bus while it resets. */
export async function retryDuringReset<T>(action: () => Promise<T>, signal: AbortSignal, forMs = RESET_MS): Promise<T> {
  for (const deadline = performance.now() + forMs; ; await pause(RETRY_MS, signal)) {
    try {
      return await action();
    } catch (error) {
      if (!(error instanceof Problem) || performance.now() > deadline) throw error;
    }
  }
}

export async function requireUsable(context: ActionContext, signal: AbortSignal): Promise<void> {
  const { device, lock } = context;
  context.sandboxes.requireNoSurvivors(context.deviceId);
  let tries = 0;
  return retryDuringReset(async () => {
    if (tries++ > 0) await lock.resolve();
    const { present, fault, spec } = device.resolved;
    if (!present || fault) throw new Problem(`${spec.name} cannot be used. ${fault ?? "It is not attached."}`);
  }, signal);
}
