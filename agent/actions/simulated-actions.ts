import { randomBytes } from "node:crypto";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { pause, withTimeLimit } from "../../system/async.ts";
import { choiceParam } from "../config/actions-params.ts";
import { flashSimulatedBoard } from "../devices/simulated.ts";
import type { ActionContext } from "./action-context.ts";
import type { Dialogue } from "./dialogue.ts";
import type { Job, Performer } from "./perform.ts";
import { Failure } from "./result.ts";
import { openDialogue } from "./serial-action.ts";

/** Slow enough to be seen as live. */
const FLASH_STEP_MS = 50;
const REPLY_MS = 5000;
const ECHO_CHECKS: Record<string, number> = { smoke: 1, full: 8, failing: 1 };

interface Check {
  name: string;
  passed: boolean;
}

function say({ workspace }: ActionContext, line: string): void {
  workspace.spool.write("stdout", `[simulated] ${line}\n`);
}

async function flash(bench: ActionContext, { files, signal }: Job): Promise<string> {
  const { digestFile } = await import("../../client/files/transfer.ts");
  const { sha256, size } = await digestFile(files.get("firmware") as string);
  const { name } = bench.device.placement.blueprint;
  say(bench, `Flashing ${size} bytes to ${name}. No hardware is involved.`);
  for (const percent of [25, 50, 75, 100]) {
    await pause(FLASH_STEP_MS, signal);
    say(bench, `Written ${percent}%`);
  }
  flashSimulatedBoard(name, sha256);
  return sha256;
}

/** Boots the board, and hands the work its console and the firmware that its banner names. */
function reboot<T>(
  bench: ActionContext,
  job: Job,
  work: (board: Dialogue, firmware: string, signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const silent = (): Error => new Failure("action", "The board did not answer.", 1);
  return withTimeLimit(REPLY_MS, silent, job.signal, async (signal) => {
    say(bench, "Rebooting");
    const board = await openDialogue(bench, signal);
    try {
      const [, firmware = ""] = await board.expect(/firmware: (\w+).*ready\n/s, signal);
      return await work(board, firmware, signal);
    } finally {
      await board.close();
    }
  });
}

const bootedFirmware = (bench: ActionContext, job: Job): Promise<unknown> =>
  reboot(bench, job, async (_, firmware) => ({ firmware }));

async function flashAndTest(bench: ActionContext, job: Job): Promise<unknown> {
  const suite = job.params.get("suite") as string;
  const flashed = await flash(bench, job);
  const checks: Check[] = [];
  function check(name: string, passed: boolean): void {
    checks.push({ name, passed });
    say(bench, `${passed ? "PASS" : "FAIL"} ${name}`);
  }
  await reboot(bench, job, async (board, firmware, signal) => {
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
  const report = { simulated: true, board: bench.device.placement.blueprint.name, ...summary, checks };
  await writeFile(join(bench.workspace.outDir, "report.json"), `${JSON.stringify(report, null, 2)}\n`);
  say(bench, `Suite ${suite}: ${summary.passed} passed, ${failed} failed`);
  if (failed > 0) throw new Failure("action", `${failed} of ${checks.length} checks failed.`, 1);
  return summary;
}

/** What a simulated board can do with no config. */
export const simulatedActions = {
  "simulated-flash": {
    files: { firmware: null },
    perform: (bench, job) => flash(bench, job).then(() => bootedFirmware(bench, job)),
  },
  "simulated-flash-and-test": {
    files: { firmware: null },
    params: { suite: { ...choiceParam(Object.keys(ECHO_CHECKS)), default: "smoke" } },
    perform: flashAndTest,
  },
  "simulated-power-cycle": { perform: bootedFirmware },
} satisfies Record<string, Performer>;
