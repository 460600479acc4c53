import ms from "ms";
import { messageOf, Problem } from "../../schemas/errors.ts";
import type { Hook } from "../config/actions-of-device.ts";
import type { Device } from "../devices/device.ts";
import type { Hold } from "../devices/hold.ts";
import { buildCommand, factsNeededBy, type Template, type Values } from "./command.ts";
import { type Facts, factsOf, requireFacts } from "./facts.ts";
import type { Lease } from "./lease.ts";
import type { PipeSupply } from "./pipes.ts";
import { MARKER, recordGroup } from "./process-group.ts";
import { runProgram } from "./program.ts";
import { pause, withTimeLimit } from "./waiting.ts";
import type { Workspace } from "./workspace.ts";

/** How long a board that has just been reset may take to come back on the bus. */
const RETURN_MS = 3000;
const LOOK_MS = 100;
const LAST_WORDS_BYTES = 300;

/** A held device, and a place to work on it. Whoever sets it up keeps the hold, and the lease if there is one. */
export interface Bench {
  device: Device;
  hold: Hold;
  workspace: Workspace;
  pipes: PipeSupply;
  configDir: string;
  /** Variables that say which work this is. */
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

export function requireUsable({ device, hold }: Bench, signal: AbortSignal): Promise<void> {
  let looks = 0;
  return patiently(async () => {
    if (looks++ > 0) await hold.resolve();
    const { present, fault, blueprint } = device.placement;
    if (!present || fault) throw new Problem(`${blueprint.name} cannot be used. ${fault ?? "It is not attached."}`);
  }, signal);
}

function currentFacts({ device, hold }: Bench, needed: string[], signal: AbortSignal): Promise<Facts> {
  return patiently(async () => {
    const facts = factsOf(await hold.resolve());
    requireFacts(facts, needed, device.description.name as string);
    return facts;
  }, signal);
}

/** Runs a command against the device as it is now, and resolves with the exit code. `verbatim` follows its own words. */
export async function runCommand(
  bench: Bench,
  template: Template,
  { signal, boundTo, params, files, forward }: Run,
  { verbatim = [], onOutput }: { verbatim?: string[]; onOutput?: (data: Buffer) => void } = {},
): Promise<number> {
  const { workspace, pipes, configDir } = bench;
  const facts = await currentFacts(bench, factsNeededBy(template), signal);
  const { argv, env } = buildCommand(template, { facts, params, files, forward, outDir: workspace.outDir, configDir });
  // An earlier program may have removed the folder that this one starts in.
  workspace.create();
  return runProgram({
    argv: [...argv, ...verbatim],
    env: {
      ...env,
      ...bench.env,
      MUSTER_DEVICE_NAME: bench.device.placement.blueprint.name,
      [MARKER]: workspace.workDir,
    },
    cwd: workspace.workDir,
    pipes,
    signal,
    boundTo,
    onStart: (group) => workspace.journal.note({ group: recordGroup(group) }),
    onOutput: onOutput ? (_, data) => onOutput(data) : (stream, data) => workspace.spool.write(stream, data),
  });
}

/** Rejects with a Problem if the hook fails. A health check's output stays out of the log but for its last words. */
export async function runHook(bench: Bench, hook: Hook, run: Run): Promise<void> {
  let tail = Buffer.alloc(0);
  const keepTail = (data: Buffer): void => {
    tail = Buffer.concat([tail, data]).subarray(-LAST_WORDS_BYTES);
  };
  const tooLong = (): Error => new Problem(`It ran for over ${ms(hook.timeout)}.`);
  try {
    const code = await withTimeLimit(hook.timeout, tooLong, run.signal, (signal) =>
      runCommand(bench, hook, { ...run, signal }, { onOutput: hook.name === "health" ? keepTail : undefined }),
    );
    if (code !== 0) throw new Problem(`It exited with ${code}.`);
  } catch (error) {
    run.signal.throwIfAborted();
    throw new Problem(`The ${hook.name} hook failed. ${messageOf(error)} ${tail}`.trim());
  }
}
