import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { occurrences } from "../../support/agent.ts";
import { spawnProgram, until } from "../../support/process.ts";
import { residentKib } from "./meter.ts";
import type { Scope } from "./scope.ts";

const GIVE_BACK_MS = 200;

export type Program = ReturnType<typeof spawnProgram>;

export const benchPath = (path: string): string => fileURLToPath(new URL(`../${path}`, import.meta.url));

/** For any Node process whose `settledKib` is read. */
export const COLLECTABLE = ["--expose-gc", `--import=${new URL("collect-garbage.js", import.meta.url)}`];

export function startProgram(scope: Scope, command: string, args: string[], options = {}): Program {
  const program = spawnProgram(command, args, options);
  scope.defer(() => program.stop("SIGKILL"));
  return program;
}

/** Resident memory once collecting garbage no longer lowers it. V8 gives freed pages back a little later. */
export async function settledKib(program: Program): Promise<number> {
  const collections = () => occurrences(program.stdout(), "Collected garbage.");
  for (let earlier = Infinity; ; ) {
    const before = collections();
    program.child.kill("SIGUSR2");
    await until(() => collections() > before, "a garbage collection");
    await sleep(GIVE_BACK_MS);
    const kib = residentKib(program.child.pid);
    if (kib > 0.99 * earlier) return kib;
    earlier = kib;
  }
}

/** Starts a script that calls `serveSteps`, and waits until it is set up. Steps are asked for one at a time. */
export async function startScript(scope: Scope, path: string, settings: object) {
  const loader = path.endsWith(".ts") ? [`--import=${import.meta.resolve("tsx")}`] : [];
  const program = startProgram(scope, process.execPath, [...loader, ...COLLECTABLE, benchPath(path)], {
    stdio: ["ignore", "pipe", "pipe", "ipc"],
    env: { BENCH_SETTINGS: JSON.stringify(settings) },
  });
  const ended = program.exited.then(() => Promise.reject(new Error(`${path} ended:\n${program.output()}`)));
  const answer = async () => (await Promise.race([once(program.child, "message"), ended]))[0].result;
  await answer();
  return {
    program,
    pid: program.child.pid,
    step(name: string, argument?: unknown) {
      program.child.send({ name, argument });
      return answer();
    },
  };
}
