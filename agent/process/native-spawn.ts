import { promisify } from "node:util";
import { allocate, cFunction, cString, words } from "../../system/libc.ts";
import { sendSignal } from "./find-and-kill.ts";
import { type Call, callOnNewThread } from "./native-thread.ts";

/** POSIX_SPAWN_SETSIGDEF, SETSIGMASK and SETSID. */
const SPAWN_FLAGS = 0x04 | 0x08 | 0x80;
/** More than any of glibc's opaque types for posix_spawn takes. */
const OPAQUE_BYTES = 512;

export interface Child {
  pid: number;
  /** Kills it, and resolves once it has gone. Call it once. */
  kill(): Promise<unknown>;
}

function childOf(pid: number): Child | undefined {
  if (pid === 0) return undefined;
  return {
    pid,
    kill() {
      sendSignal(pid, "SIGKILL");
      return promisify(cFunction("int waitpid(int, void *, int)").async)(pid, null, 0);
    },
  };
}

/**
 * Starts a process with no environment, in a session of its own, from a thread that has made these calls. Undefined if
 * it did not start. `stdio` gives its descriptors from 0 up, each of which is higher in the agent.
 */
export function spawnAfter(calls: Call[], argv: string[], stdio: number[]): Child | undefined {
  const [actions, attributes, signals] = [allocate(OPAQUE_BYTES), allocate(OPAQUE_BYTES), allocate(OPAQUE_BYTES)];
  cFunction("int posix_spawn_file_actions_init(void *)")(actions);
  for (const [to, from] of stdio.entries()) {
    cFunction("int posix_spawn_file_actions_adddup2(void *, int, int)")(actions, from, to);
  }
  cFunction("int posix_spawnattr_init(void *)")(attributes);
  cFunction("int posix_spawnattr_setflags(void *, short)")(attributes, SPAWN_FLAGS);
  // Node ignores SIGPIPE, which a child would inherit.
  cFunction("int posix_spawnattr_setsigdefault(void *, void *)")(attributes, signals.fill(0xff));
  const strings = argv.map(cString);
  const pid = allocate(4);
  callOnNewThread([
    ...calls,
    ["posix_spawn", pid, strings[0] as Buffer, actions, attributes, words(...strings, 0), words(0)],
  ]);
  strings.length = 0;
  cFunction("int posix_spawn_file_actions_destroy(void *)")(actions);
  return childOf(pid.readInt32LE());
}
