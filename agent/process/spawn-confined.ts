import { closeSync } from "node:fs";
import { words } from "../../system/libc.ts";
import { dropCapabilities, KEPT_CAPABILITIES, statusOf } from "./capabilities.ts";
import { enterNamespace, hasOwnNamespace } from "./device-mask.ts";
import { type AccessRule, cannotIsolate, createRuleset, enforceRuleset, landlockVersion, SINCE } from "./landlock.ts";
import { type ListenObserver, observeListens } from "./listen-observer.ts";
import { type Child, spawnAfter } from "./native-spawn.ts";
import type { Call } from "./native-thread.ts";
import { hasControlSockets } from "./private-paths.ts";
import { ABIS, buildFilter, type Denials } from "./seccomp.ts";

const PR_SET_SECCOMP = 22;
const PR_SET_NO_NEW_PRIVS = 38;
const SECCOMP_MODE_FILTER = 2;

export interface Confinement {
  rules: AccessRule[];
  /** The config allows Unix sockets anywhere. */
  anyUnixSocket: boolean;
  /** A descriptor of the mount namespace to enter. */
  namespace: number | undefined;
  listens?: ListenObserver | undefined;
}

/** What the seccomp filter must deny, because this version of Landlock cannot. */
export function denialsFor(version: number, anyUnixSocket: boolean): Denials {
  return {
    truncate: version < SINCE.truncate,
    unixSockets: version < SINCE.unixSockets && !anyUnixSocket && hasControlSockets(),
    signalsTo: version < SINCE.scopes ? [process.pid, -process.pid, -1] : [],
  };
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
  if (namespace !== undefined) calls.unshift(...enterNamespace(namespace));
  const observation = listens && observeListens(ABIS, listens);
  if (observation) calls.push(observation.call);
  let child: Child | undefined;
  let observed: boolean | undefined;
  try {
    child = spawnAfter(calls, argv, stdio);
  } finally {
    closeSync(ruleset);
    // C has only the filter's address, so this use keeps it from being garbage collected until now.
    filter.fill(0);
    observed = observation?.start();
    if (observed === false) listens?.onFailure(new Error("seccomp gives no notifications here"));
  }
  if (!child) throw new Error(`The host cannot start ${argv[0]}. Check that it has memory and process ids to spare.`);

  const its = statusOf(child.pid);
  const applied = {
    no_new_privs: its("NoNewPrivs") === 1n,
    capset: (its("CapPrm") & ~KEPT_CAPABILITIES) === 0n,
    seccomp: its("Seccomp_filters") > own("Seccomp_filters") + (observed ? 1n : 0n),
    setns: namespace === undefined || hasOwnNamespace(child.pid),
  };
  const [refused] = Object.entries(applied).find(([, done]) => !done) ?? [];
  if (!refused) return child;
  await child.kill();
  throw cannotIsolate(`The kernel refused ${refused}. Allow it in the kernel's config, the unit or the container`);
}
