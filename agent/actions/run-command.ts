import ms from "ms";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { withTimeLimit } from "../../system/async.ts";
import { ignoring, isProblem, isSystemError, reportUnless } from "../../system/bugs.ts";
import type { Action, Hook } from "../config/device-actions.ts";
import { requireVars } from "../config/device-values.ts";
import type { Role } from "../process/process-marks.ts";
import { type ActionContext, type RunOptions, retryDuringReset } from "./action-context.ts";
import { buildCommand, type CommandTemplate, factsNeededBy, templatesOf } from "./build-command.ts";
import { factsOf, requireFacts } from "./device-facts.ts";
import { VarMask } from "./mask-vars.ts";
import { filesOf, otherBoardsOf } from "./other-boards.ts";
import { needsOf, tempDirOf } from "./sandbox-needs.ts";

/** How much of a failed health check's output goes into the error. */
const TAIL_BYTES = 300;
/** How long a part that comes and goes with the power may take to appear, for an action that needs it. */
const POWER_UP_MS = 30_000;
const CAME_BACK =
  "The board came back under new device files, which the action's sandbox may have refused. " +
  "If it needs them, give the action `reenumerates: true` in the host's config.";

interface CommandOptions {
  /** Arguments to append as they are, with no placeholders filled in. */
  verbatim?: string[];
  onOutput?: (data: Buffer) => void;
  role?: Role;
  /** The action that the command is, which keeps it from other boards. */
  action?: Action;
}

/** Runs a command in the workspace's sandbox, against the device as it is now, and resolves with the exit code. */
export async function runCommand(
  context: ActionContext,
  template: CommandTemplate,
  { signal, lease, params, files, forward, listens }: RunOptions,
  { verbatim = [], onOutput, role = "action", action }: CommandOptions = {},
): Promise<number> {
  const { device, workspace, configDir } = context;
  const { workDir, outDir } = workspace;
  const { vars } = device.resolved.spec;
  requireVars(templatesOf(template), device.resolved.spec);
  const powersUp = action && device.resolved.parts.some(({ spec }) => spec.optional);
  const parts = await retryDuringReset(
    async () => {
      const current = await context.lock.resolve();
      requireFacts(factsOf(current), factsNeededBy(template), device.description.name as string);
      return current;
    },
    signal,
    powersUp ? POWER_UP_MS : undefined,
  );
  const { argv, env } = buildCommand(template, {
    facts: factsOf(parts),
    vars,
    params,
    files,
    forward,
    outDir,
    configDir,
  });
  // An earlier program may have removed `out`.
  workspace.create();
  const sandbox = context.sandboxes.of(workspace, () => needsOf(context, parts));
  const otherBoards = action && otherBoardsOf(device, action);
  const maskOf = (stream: "stdout" | "stderr"): VarMask =>
    new VarMask(vars, onOutput ?? ((data) => workspace.spool.write(stream, data)));
  const masks = { stdout: maskOf("stdout"), stderr: maskOf("stderr") };
  const urls = factsNeededBy(template).flatMap((name) => (name.endsWith("tty_url") && factsOf(parts).get(name)) || []);
  const takeBack = await context.lock.lendRemotePorts(urls);
  const running = sandbox.run({
    argv: [...argv, ...verbatim],
    env: {
      TMPDIR: tempDirOf(workDir),
      ...env,
      ...context.env,
      MUSTER_DEVICE_ID: context.deviceId,
      MUSTER_DEVICE_NAME: device.resolved.spec.name,
      MUSTER_WORK_DIR: workDir,
    },
    cwd: workDir,
    role: forward ? "server" : role,
    signal,
    lease,
    otherBoards,
    listens,
    onOutput: (stream, data) => masks[stream].write(data),
  });
  const code = await running.finally(() => {
    for (const mask of Object.values(masks)) mask.end();
    return takeBack();
  });
  if (code !== 0 && otherBoards && otherBoards.newFiles !== "any" && context.sandboxes.isolates) {
    const now = await context.lock.resolve().catch(ignoring(isProblem));
    if (filesOf(now ?? []).some((path) => !filesOf(parts).includes(path))) workspace.spool.writeNotice(CAME_BACK);
  }
  return code;
}

/** Rejects with a Problem if the hook fails. A health check's output is not logged, but its end is in the error. */
export async function runHook(context: ActionContext, hook: Hook, options: RunOptions): Promise<void> {
  let tail = Buffer.alloc(0);
  const keepTail = (data: Buffer): void => {
    tail = Buffer.concat([tail, data]).subarray(-TAIL_BYTES);
  };
  const onOutput = hook.name === "health" ? keepTail : undefined;
  const tooLong = (): Error => new Problem(`It ran for over ${ms(hook.timeout)}.`);
  try {
    const code = await withTimeLimit(hook.timeout, tooLong, options.signal, (signal) =>
      runCommand(context, hook, { ...options, signal }, { role: hook.name, onOutput }),
    );
    if (code !== 0) throw new Problem(`It exited with ${code}.`);
  } catch (error) {
    options.signal.throwIfAborted();
    reportUnless(error, isProblem, isSystemError);
    throw new Problem(`The ${hook.name} hook failed. ${messageOf(error)} ${tail}`.trim(), { cause: error });
  }
}
