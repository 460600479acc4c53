import { randomBytes } from "node:crypto";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { pause, withTimeLimit } from "../../system/async.ts";
import { builtinSignatures } from "../config/signatures.ts";
import { flashSimulatedBoard } from "../devices/simulated-board.ts";
import type { ActionArgs, ActionContext, ActionHandler } from "./action-context.ts";
import { SerialExpect } from "./serial-expect.ts";
import { Failure } from "./verdict.ts";

/** Slow enough to watch the log arrive live. */
const FLASH_STEP_MS = 50;
const REPLY_MS = 5000;
const ECHO_CHECKS: Record<string, number> = { smoke: 1, full: 8, failing: 1 };

function print({ workspace }: ActionContext, line: string): void {
  workspace.spool.write("stdout", `[simulated] ${line}\n`);
}

async function flash(context: ActionContext, { files, signal }: ActionArgs): Promise<string> {
  const { digestFile } = await import("../../client/files/digest.ts");
  const { sha256, size } = await digestFile(files.get("firmware") as string);
  const { name } = context.device.resolved.spec;
  print(context, `Flashing ${size} bytes to ${name}. No hardware is involved.`);
  for (const percent of [25, 50, 75, 100]) {
    await pause(FLASH_STEP_MS, signal);
    print(context, `Written ${percent}%`);
  }
  flashSimulatedBoard(name, sha256);
  return sha256;
}

/** Boots the board, and calls `work` with its console and the firmware that its banner names. */
function reboot<T>(
  context: ActionContext,
  args: ActionArgs,
  work: (board: SerialExpect, firmware: string, signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const silent = (): Error => new Failure("action", "The board did not answer.", 1);
  return withTimeLimit(REPLY_MS, silent, args.signal, async (signal) => {
    print(context, "Rebooting");
    const board = new SerialExpect(await context.lock.open(), (data) => context.workspace.spool.write("stdout", data));
    try {
      const [, firmware = ""] = await board.expect(/firmware: (\w+).*ready\n/s, signal);
      return await work(board, firmware, signal);
    } finally {
      await board.close();
    }
  });
}

const bootedFirmware = (context: ActionContext, args: ActionArgs): Promise<unknown> =>
  reboot(context, args, async (_, firmware) => ({ firmware }));

async function flashAndTest(context: ActionContext, args: ActionArgs): Promise<unknown> {
  const suite = args.params.get("suite") as string;
  const flashed = await flash(context, args);
  const checks: { name: string; passed: boolean }[] = [];
  function check(name: string, passed: boolean): void {
    checks.push({ name, passed });
    print(context, `${passed ? "PASS" : "FAIL"} ${name}`);
  }
  await reboot(context, args, async (board, firmware, signal) => {
    async function ask(line: string): Promise<string | undefined> {
      await board.send(`${line}\r\n`, signal);
      return (await board.expect(/(.*)\n/, signal))[1];
    }
    check("boots the firmware that was flashed", firmware === flashed);
    for (let round = 1; round <= (ECHO_CHECKS[suite] ?? 0); round++) {
      const line = `ping ${randomBytes(4 * round).toString("hex")}`;
      check(`echoes ${line.length} bytes`, (await ask(line)) === line);
    }
    if (suite === "failing") check("answers ping with pong", (await ask("ping")) === "pong");
  });
  const failed = checks.filter(({ passed }) => !passed).length;
  const summary = { suite, firmware: flashed, passed: checks.length - failed, failed };
  const report = { simulated: true, board: context.device.resolved.spec.name, ...summary, checks };
  await writeFile(join(context.workspace.outDir, "report.json"), `${JSON.stringify(report, null, 2)}\n`);
  print(context, `Suite ${suite}: ${summary.passed} passed, ${failed} failed`);
  if (failed > 0) throw new Failure("action", `${failed} of ${checks.length} checks failed.`, 1);
  return summary;
}

/** What a simulated board can do with no config. */
export const simulatedActions = {
  "simulated-flash": {
    ...builtinSignatures["simulated-flash"],
    run: (context, args) => flash(context, args).then(() => bootedFirmware(context, args)),
  },
  "simulated-flash-and-test": { ...builtinSignatures["simulated-flash-and-test"], run: flashAndTest },
  "simulated-power-cycle": { run: bootedFirmware },
} satisfies Record<string, ActionHandler>;
