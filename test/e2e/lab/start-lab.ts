import { randomInt } from "node:crypto";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { finished, freePort, MAIN, spawnProgram, tempDir, until } from "../../support/process.ts";

const START = fileURLToPath(new URL("../../../examples/lab/start.js", import.meta.url));
/** For a first download, or an emulated boot on a busy machine. */
const PATIENCE_MS = 300_000;

/** Waits for what a program prints, each time after the last match. */
export function expecter(program) {
  let from = 0;
  return async (pattern: RegExp) => {
    const found = () => {
      const match = pattern.exec(program.output().slice(from));
      if (!match && program.child.exitCode !== null) throw new Error("It has ended");
      return match;
    };
    const match = await until(found, String(pattern), PATIENCE_MS).catch(({ message }) => {
      throw new Error(`No ${pattern}. ${message}:\n${program.output()}`);
    });
    from += match.index + match[0].length;
    return match;
  };
}

/** The example lab, on addresses of its own so that it meets no other. Its images stay in the user's cache. */
export async function startLab() {
  const dataDir = tempDir();
  const network = `127.${randomInt(1, 255)}.${randomInt(256)}`;
  const flags = ["--data-dir", dataDir, "--port", `${await freePort()}`, "--http-port", `${await freePort()}`];
  const program = spawnProgram(process.execPath, [START, ...flags], { env: { LAB_NETWORK: network } });
  await expecter(program)(/Try next/);
  return { ...program, network, env: { MUSTER_PROFILE: join(dataDir, "admin.json") } };
}

/** The `muster` command, with these variables. */
export function commandWith(env) {
  const start = (...args) => spawnProgram(process.execPath, [MAIN, ...args], { env, stdio: "pipe" });
  return { start, run: (...args) => outputOf(start(...args)) };
}

/** What a program that must succeed has printed. */
export async function outputOf(program) {
  program.child.stdin?.end();
  const { code, stdout } = await finished(program);
  if (code !== 0) throw new Error(`${program.child.spawnargs.join(" ")} exited with ${code}:\n${program.output()}`);
  return stdout.trim();
}
