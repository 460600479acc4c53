import { closeSync, readlinkSync } from "node:fs";
import { promisify } from "node:util";
import { allocate, cFunction, cString, words } from "../../system/libc.ts";
import { sendSignal } from "./find-and-kill.ts";
import { type AccessRule, cannotIsolate, createRuleset, enforceRuleset, landlockVersion, SINCE } from "./landlock.ts";
import { type ListenObserver, observeListens } from "./listen-observer.ts";
import { type Call, callOnNewThread } from "./native-thread.ts";
import { hasControlSockets } from "./private-paths.ts";
import { ABIS, buildFilter, type Denials } from "./seccomp.ts";
import { textOf } from "./try-read.ts";

const PR_SET_SECCOMP = 22;
const PR_SET_NO_NEW_PRIVS = 38;
const SECCOMP_MODE_FILTER = 2;
const CLONE_FS = 0x200;
const CLONE_NEWNS = 0x20000;
const CAPABILITY_VERSION = 0x20080522;
/** CHOWN, DAC_OVERRIDE, FOWNER and NET_BIND_SERVICE: `tar` and a TFTP server need them, and Landlock still applies. */
const KEPT_CAPABILITIES = (1n << 0n) | (1n << 1n) | (1n << 3n) | (1n << 10n);
/** POSIX_SPAWN_SETSIGDEF, SETSIGMASK and SETSID. */
const SPAWN_FLAGS = 0x04 | 0x08 | 0x80;
/** More than any of glibc's opaque types for posix_spawn takes. */
const OPAQUE_BYTES = 512;

export interface Confinement {
  rules: AccessRule[];
  /** The config allows Unix sockets anywhere. */
  anyUnixSocket: boolean;
  /** A descriptor of the mount namespace to enter. */
  namespace: number | undefined;
  listens?: ListenObserver | undefined;
}

export interface Child {
  pid: number;
  /** Kills it, and resolves once it has gone. Call it once. */
  kill(): Promise<unknown>;
}

/** What the seccomp filter must deny, because this version of Landlock cannot. */
export function denialsFor(version: number, anyUnixSocket: boolean): Denials {
  return {
    truncate: version < SINCE.truncate,
    unixSockets: version < SINCE.unixSockets && !anyUnixSocket && hasControlSockets(),
    signalsTo: version < SINCE.scopes ? [process.pid, -process.pid, -1] : [],
  };
}

function statusOf(pid: number | "self"): (field: string) => bigint {
  const status = textOf(`/proc/${pid}/status`);
  return (field) => BigInt(`0x${new RegExp(`^${field}:\\s(\\w+)`, "m").exec(status)?.[1] ?? 0}`);
}

/** With no new privileges, not even root regains a capability at exec. */
function dropCapabilities(permitted: bigint): Call {
  const [header, sets] = [allocate(8), allocate(24)];
  header.writeUInt32LE(CAPABILITY_VERSION);
  for (const offset of [0, 4]) sets.writeUInt32LE(Number(permitted & KEPT_CAPABILITIES), offset);
  return ["capset", header, sets];
}

/** The pid is 0 if it did not start. `stdio` gives its descriptors from 0 up, each of which is higher in the agent. */
function spawnAfter(calls: Call[], argv: string[], stdio: number[]): number {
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
  return pid.readInt32LE();
}

/**
 * Starts a process with no environment, in a session of its own, under Landlock and a system call filter. The thread
 * that made it shares its Landlock domain and the agent's memory, and has ended by the time that this returns.
 * Landlock leaves no trace in /proc, so the caller must see the process fail to read something before trusting it.
 */
export async function spawnConfined(argv: string[], stdio: number[], confinement: Confinement): Promise<Child> {
  const { rules, anyUnixSocket, namespace, listens } = confinement;
  const version = landlockVersion();
  if (!ABIS) throw cannotIsolate("Use an x86 or Arm processor");
  const own = statusOf("self");
  const filter = buildFilter(ABIS, denialsFor(version, anyUnixSocket));
  const ruleset = createRuleset(version, rules, anyUnixSocket);
  const calls: Call[] = [
    ["prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0],
    dropCapabilities(own("CapPrm")),
    enforceRuleset(ruleset),
    ["prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, words(filter.length / 8, filter), 0, 0],
  ];
  if (namespace !== undefined) calls.unshift(["unshare", CLONE_FS], ["setns", namespace, CLONE_NEWNS]);
  const observation = listens && observeListens(ABIS, listens);
  if (observation) calls.push(observation.call);
  let pid: number;
  let observed: boolean | undefined;
  try {
    pid = spawnAfter(calls, argv, stdio);
  } finally {
    closeSync(ruleset);
    // C has only the filter's address, so this use keeps it from being garbage collected until now.
    filter.fill(0);
    observed = observation?.start();
    if (observed === false) listens?.onFailure(new Error("seccomp gives no notifications here"));
  }
  if (pid === 0)
    throw new Error(`The host cannot start ${argv[0]}. Check that it has memory and process ids to spare.`);
  const kill = (): Promise<unknown> => {
    sendSignal(pid, "SIGKILL");
    return promisify(cFunction("int waitpid(int, void *, int)").async)(pid, null, 0);
  };

  const its = statusOf(pid);
  const applied = {
    no_new_privs: its("NoNewPrivs") === 1n,
    capset: (its("CapPrm") & ~KEPT_CAPABILITIES) === 0n,
    seccomp: its("Seccomp_filters") > own("Seccomp_filters") + (observed ? 1n : 0n),
    setns: namespace === undefined || readlinkSync(`/proc/${pid}/ns/mnt`) !== readlinkSync("/proc/self/ns/mnt"),
  };
  const [refused] = Object.entries(applied).find(([, done]) => !done) ?? [];
  if (!refused) return { pid, kill };
  await kill();
  throw cannotIsolate(`The kernel refused ${refused}. Allow it in the kernel's config, the unit or the container`);
}
