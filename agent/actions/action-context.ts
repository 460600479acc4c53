import ms from "ms";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { pause, withTimeLimit } from "../../system/async.ts";
import { isProblem, isSystemError, reportUnless } from "../../system/bugs.ts";
import type { Hook } from "../config/actions-of-device.ts";
import type { Device } from "../devices/device.ts";
import type { DeviceLock } from "../devices/device-lock.ts";
import type { Part } from "../discovery/resolve-devices.ts";
import type { Role } from "../process/marks.ts";
import type { Sandboxes } from "../process/sandboxes.ts";
import type { Lease } from "../tasks/lease.ts";
import type { Workspace } from "../workspace/workspace.ts";
import { buildCommand, factsNeededBy, type Template, type Values } from "./command.ts";
import { factsOf, requireFacts } from "./facts.ts";
import { needsOf, tempDirOf } from "./sandbox-needs.ts";

/** How long a board that has just been reset may take to come back on the bus. */
const RETURN_MS = 3000;
const LOOK_MS = 100;
const LAST_WORDS_BYTES = 300;

/** A held device, and a place to work on it. Whoever sets it up keeps the hold, and closes the sandbox. */
export interface ActionContext {
  device: Device;
  hold: DeviceLock;
  workspace: Workspace;
  sandboxes: Sandboxes;
  configDir: string;
  /** Variables that say which work this is, MUSTER_DEVICE_ID among them. */
  env: Record<string, string>;
}

export interface Run extends Pick<Values, "params" | "files" | "forward"> {
  signal: AbortSignal;
  /** A lease that programs must not outlive. */
  boundTo?: Lease | undefined;
}

/** Tries again for a moment, since a board is off the bus while it resets. */
export async function patiently<T>(look: () => Promise<T>, signal: AbortSignal): Promise<T> {
  for (const deadline = performance.now() + RETURN_MS; ; await pause(LOOK_MS, signal)) {
    try {
      return await look();
    } catch (error) {
      if (!(error instanceof Problem) || performance.now() > deadline) throw error;
    }
  }
}

function deviceIdOf({ env }: ActionContext): string {
  return env.MUSTER_DEVICE_ID as string;
}

export async function requireUsable(bench: ActionContext, signal: AbortSignal): Promise<void> {
  const { device, hold } = bench;
  bench.sandboxes.requireNoSurvivors(deviceIdOf(bench));
  let looks = 0;
  return patiently(async () => {
    if (looks++ > 0) await hold.resolve();
    const { present, fault, blueprint } = device.placement;
    if (!present || fault) throw new Problem(`${blueprint.name} cannot be used. ${fault ?? "It is not attached."}`);
  }, signal);
}

function currentParts({ device, hold }: ActionContext, needed: string[], signal: AbortSignal): Promise<Part[]> {
  return patiently(async () => {
    const parts = await hold.resolve();
    requireFacts(factsOf(parts), needed, device.description.name as string);
    return parts;
  }, signal);
}

interface CommandOptions {
  /** Follows the command's own words. */
  verbatim?: string[];
  onOutput?: (data: Buffer) => void;
  role?: Role;
}

/** Runs a command in the workspace's sandbox, against the device as it is now, and resolves with the exit code. */
export async function runCommand(
  bench: ActionContext,
  template: Template,
  { signal, boundTo, params, files, forward }: Run,
  { verbatim = [], onOutput, role = "action" }: CommandOptions = {},
): Promise<number> {
  const { device, workspace, configDir } = bench;
  const { workDir, outDir } = workspace;
  const parts = await currentParts(bench, factsNeededBy(template), signal);
  const { argv, env } = buildCommand(template, { facts: factsOf(parts), params, files, forward, outDir, configDir });
  // An earlier program may have removed `out`.
  workspace.create();
  const place = { deviceId: deviceIdOf(bench), workDir, configDir };
  const sandbox = bench.sandboxes.of(workspace, () => needsOf(device.repertoire, parts, place));
  return sandbox.run({
    argv: [...argv, ...verbatim],
    env: {
      TMPDIR: tempDirOf(workDir),
      ...env,
      ...bench.env,
      MUSTER_DEVICE_NAME: device.placement.blueprint.name,
      MUSTER_WORK_DIR: workDir,
    },
    cwd: workDir,
    role,
    signal,
    boundTo,
    onOutput: onOutput ? (_, data) => onOutput(data) : (stream, data) => workspace.spool.write(stream, data),
  });
}

/** Rejects with a Problem if the hook fails. A health check's output stays out of the log but for its last words. */
export async function runHook(bench: ActionContext, hook: Hook, run: Run): Promise<void> {
  let tail = Buffer.alloc(0);
  const keepTail = (data: Buffer): void => {
    tail = Buffer.concat([tail, data]).subarray(-LAST_WORDS_BYTES);
  };
  const onOutput = hook.name === "health" ? keepTail : undefined;
  const tooLong = (): Error => new Problem(`It ran for over ${ms(hook.timeout)}.`);
  try {
    const code = await withTimeLimit(hook.timeout, tooLong, run.signal, (signal) =>
      runCommand(bench, hook, { ...run, signal }, { role: hook.name, onOutput }),
    );
    if (code !== 0) throw new Problem(`It exited with ${code}.`);
  } catch (error) {
    run.signal.throwIfAborted();
    reportUnless(error, isProblem, isSystemError);
    throw new Problem(`The ${hook.name} hook failed. ${messageOf(error)} ${tail}`.trim());
  }
}
