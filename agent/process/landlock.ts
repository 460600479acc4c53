import { closeSync, constants, openSync } from "node:fs";
import { allocate, cFunction, checked, lastErrno, syscall } from "../../system/libc.ts";
import { CannotStart } from "./executable.ts";
import type { Call } from "./native-thread.ts";
import { ifReachable } from "./try-read.ts";

// From linux/landlock.h. The system calls have the same numbers on every architecture.
const CREATE_RULESET = 444;
const ADD_RULE = 445;
const RESTRICT_SELF = 446;
const ASK_VERSION = 1;
const RULE_PATH_BENEATH = 1;
const O_PATH = 0o10000000;
const EINVAL = 22;

const EXECUTE = 1 << 0;
const WRITE_FILE = 1 << 1;
const READ_FILE = 1 << 2;
const READ_DIR = 1 << 3;
const MAKE_CHAR = 1 << 6;
const MAKE_BLOCK = 1 << 11;
const REFER = 1 << 13;
const TRUNCATE = 1 << 14;
const RESOLVE_UNIX = 1 << 16;
const FIRST_RIGHTS = REFER - 1;
const FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | RESOLVE_UNIX;
const SCOPE_ABSTRACT_SOCKETS = 1;
const SCOPE_SIGNALS = 2;

/** The version of Landlock that brought each feature. */
export const SINCE = { refer: 2, truncate: 3, scopes: 6, unixSockets: 9 } as const;

const RIGHTS = {
  list: READ_DIR,
  read: READ_DIR | READ_FILE | EXECUTE,
  /** Read and write what is there, but add and remove nothing. */
  use: READ_DIR | READ_FILE | WRITE_FILE | TRUNCATE,
  write: ~(MAKE_CHAR | MAKE_BLOCK),
};

/** Access to a real path and all that is under it. */
export interface AccessRule {
  path: string;
  access: keyof typeof RIGHTS;
}

const WHY_MISSING: Record<string, string> = {
  ENOSYS: "This kernel has no Landlock, or a container hides it. Use Linux 5.13 or later with CONFIG_SECURITY_LANDLOCK",
  EOPNOTSUPP: "Landlock is turned off. Add landlock to lsm= on the kernel's command line",
  EPERM: "A system call filter blocks Landlock. Run `muster agent install` again, or allow landlock_* in the container",
};

export function cannotIsolate(remedy: string): CannotStart {
  return new CannotStart(
    `This host cannot isolate programs, so it runs none. ${remedy}. ` +
      "Or put `isolation: none` in the agent's config, which lets programs read all that the agent can.",
  );
}

/** Throws a Problem if there is no Landlock. MUSTER_LANDLOCK_ABI makes the kernel seem older, for tests. */
export function landlockVersion(): number {
  if (process.platform !== "linux") throw cannotIsolate("Use Linux");
  const ceiling = Number(process.env.MUSTER_LANDLOCK_ABI || Infinity);
  if (!(ceiling > 0)) throw cannotIsolate(WHY_MISSING.ENOSYS as string);
  try {
    return Math.min(ceiling, syscall("landlock_create_ruleset", CREATE_RULESET, 0, 0, ASK_VERSION, 0));
  } catch (error) {
    // Node calls EOPNOTSUPP by its other name.
    const why = WHY_MISSING[(error as NodeJS.ErrnoException).code?.replace("ENOTSUP", "EOPNOTSUPP") ?? ""];
    throw why ? cannotIsolate(why) : error;
  }
}

/** `struct landlock_path_beneath_attr`. A root agent adds hundreds of rules for each attempt. */
const ruleAttributes = allocate(12);

function addRule(ruleset: number, { path, access }: AccessRule, handled: number): void {
  // A link put in its place since the path was resolved grants nothing.
  const target = ifReachable(() => openSync(path, O_PATH | constants.O_NOFOLLOW));
  if (target === undefined) return;
  const add = (rights: number): number => {
    ruleAttributes.writeUInt32LE(rights, 0);
    ruleAttributes.writeInt32LE(target, 8);
    const call = cFunction("long syscall(long, long, long, void *, long)");
    return rights && call(ADD_RULE, ruleset, RULE_PATH_BENEATH, ruleAttributes, 0);
  };
  try {
    const rights = RIGHTS[access] & handled;
    // The kernel refuses a folder's rights for a file, which costs less than asking what this is.
    const result = add(rights);
    checked(
      `landlock_add_rule for ${path}`,
      result === -1 && lastErrno() === EINVAL ? add(rights & FILE_RIGHTS) : result,
    );
  } finally {
    closeSync(target);
  }
}

/** A descriptor, for the caller to close, that allows these rules and denies all else that this version can. */
export function createRuleset(version: number, rules: AccessRule[], anyUnixSocket: boolean): number {
  const handled =
    FIRST_RIGHTS |
    (version >= SINCE.refer ? REFER : 0) |
    (version >= SINCE.truncate ? TRUNCATE : 0) |
    (version >= SINCE.unixSockets && !anyUnixSocket ? RESOLVE_UNIX : 0);
  const attributes = allocate(24);
  attributes.writeUInt32LE(handled, 0);
  if (version >= SINCE.scopes) {
    attributes.writeUInt32LE(SCOPE_SIGNALS | (anyUnixSocket ? 0 : SCOPE_ABSTRACT_SOCKETS), 16);
  }
  const ruleset = syscall("landlock_create_ruleset", CREATE_RULESET, attributes, attributes.length, 0, 0);
  try {
    for (const rule of rules) addRule(ruleset, rule, handled);
    return ruleset;
  } catch (error) {
    closeSync(ruleset);
    throw error;
  }
}

export function enforceRuleset(ruleset: number): Call {
  return ["syscall", RESTRICT_SELF, ruleset, 0];
}
