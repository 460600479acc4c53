import { spawn } from "node:child_process";
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import { constants, homedir, tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

/** The `muster` command, as it is shipped. */
export const MAIN = fileURLToPath(new URL("../../dist/cli/main.js", import.meta.url));
/** Under MUSTER_TEST_SLOW_LINK all the tests of a file share one slow link. */
const TIMEOUT_MS = process.env.MUSTER_TEST_SLOW_LINK ? 200_000 : 100_000;

const children = new Set<ReturnType<typeof spawn>>();
const folders: string[] = [];

process.on("exit", () => {
  for (const child of children) child.kill("SIGKILL");
  for (const folder of folders) rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
});
// Ava ends a test file's process with SIGTERM. Like Ctrl-C, that would skip the clean-up above.
for (const signal of ["SIGTERM", "SIGINT"]) process.on(signal, () => process.exit(128 + constants.signals[signal]));

export function tempDir() {
  folders.push(mkdtempSync(join(tmpdir(), "muster-test-")));
  return folders.at(-1);
}

/** Polls until the condition gives something truthy, and returns that. Long waits poll less often, to save CPU. */
export async function until(condition, what = String(condition), timeoutMs = TIMEOUT_MS) {
  const began = performance.now();
  for (;;) {
    const value = await condition();
    if (value) return value;
    const waitedMs = performance.now() - began;
    if (waitedMs > timeoutMs) throw new Error(`Gave up waiting for: ${what}`);
    await sleep(Math.min(20 + waitedMs / 20, 200));
  }
}

/**
 * A port below the range that the kernel hands out, so that no outgoing connection takes it during a restart. The UDP
 * port of the same number is held until this process ends, so that no test, here or in another file, gets it again.
 */
export async function freePort() {
  for (;;) {
    const port = 10_000 + Math.floor(Math.random() * 22_000);
    const claim = createSocket("udp4").unref();
    const claimed = once(claim, "listening").catch(() => false);
    claim.bind(port, "127.0.0.1");
    if (!(await claimed)) continue;
    const server = createServer().listen(port, "127.0.0.1");
    const free = await once(server, "listening").catch(() => false);
    if (!free) continue;
    await once(server.close(), "close");
    return port;
  }
}

/** Starts a program. It sees none of the developer's own Muster settings or data. */
export function spawnProgram(command, args, { env = {}, ...options } = {}) {
  const inherited = Object.entries(process.env).filter(
    // Node spends half of its start on reading such a file, which only npm needs.
    ([name]) => !name.startsWith("MUSTER_") && !(name === "NODE_EXTRA_CA_CERTS" && command === process.execPath),
  );
  const child = spawn(command, args, {
    env: {
      // Even with another home folder, it finds MongoDB and the compiled code.
      XDG_CACHE_HOME: join(homedir(), ".cache"),
      ...Object.fromEntries(inherited),
      XDG_DATA_HOME: join(tmpdir(), `muster-test-none-${process.pid}`),
      ...env,
    },
    stdio: ["ignore", "pipe", "pipe"],
    ...options,
  });
  children.add(child);
  const text = { stdout: "", stderr: "", both: "" };
  for (const stream of ["stdout", "stderr"]) {
    child[stream]?.setEncoding("utf8").on("data", (chunk) => {
      text[stream] += chunk;
      text.both += chunk;
    });
  }
  let ended = false;
  const exited = once(child, "close").then(([code]) => {
    ended = true;
    children.delete(child);
    return code;
  });
  return {
    child,
    exited,
    output: () => text.both,
    stdout: () => text.stdout,
    stderr: () => text.stderr,
    /** Resolves with the match, for a pattern. Fails with the output if the program ends first. */
    waitFor: (wanted) =>
      until(() => {
        const found = typeof wanted === "string" ? text.both.includes(wanted) : wanted.exec(text.both);
        if (!found && ended) throw new Error("it ended");
        return found;
      }).catch((error) => Promise.reject(new Error(`No ${wanted} from ${args[1]} (${error.message}):\n${text.both}`))),
    stop(signal = "SIGTERM") {
      child.kill(signal);
      return exited;
    },
  };
}

/** Runs a module's text, in which `source("cli/logger.ts")` imports that file. */
export function spawnScript(script, options?) {
  const source = `const source = (path) => import(${JSON.stringify(new URL("../../", import.meta.url))} + path);`;
  const flags = ["--import=tsx", "--input-type=module"];
  return spawnProgram(process.execPath, [...flags, "-e", `${source}${script}`], options);
}

export function spawnMuster(args, options?) {
  return spawnProgram(process.execPath, [MAIN, ...args], options);
}

/** Any command may say this on a busy machine. */
const SLOW_SERVER =
  /^muster: (Waiting for (a connection to|an answer from the server at) .*|The server has answered\.)\n/gm;

export async function finished(program) {
  return { code: await program.exited, stdout: program.stdout(), stderr: program.stderr().replace(SLOW_SERVER, "") };
}

export function runMuster(args, options?) {
  return finished(spawnMuster(args, options));
}
