import { spawnSync } from "node:child_process";
import { statSync } from "node:fs";
import { resolve } from "node:path";
import { messageOf, Problem } from "../../schemas/errors.ts";

/**
 * Root works in a state folder as its owner. What it writes must stay readable by the service, and since actions can
 * write there, a link in it could lead anywhere. So this runs `muster agent SUBCOMMAND` as the owner, and gives its exit
 * code. It gives undefined if this process may do the work itself.
 *
 * It takes a new process: a Node that uses the system's libuv, as Debian's does, refuses to change its own user.
 */
export function runAsOwnerOf(stateDir: string, subcommand: string, input = ""): number | undefined {
  const owner = process.geteuid?.() === 0 && statSync(stateDir, { throwIfNoEntry: false });
  if (!owner || owner.uid === 0) return undefined;
  const args = [process.argv[1] as string, "agent", subcommand, "--state-dir", resolve(stateDir)];
  const { uid, gid } = owner;
  const { status, error } = spawnSync(process.execPath, args, { uid, gid, cwd: "/", input, stdio: ["pipe", 1, 2] });
  if (error) {
    throw new Problem(
      `User ${uid}, who owns ${stateDir}, cannot run ${process.execPath} (${messageOf(error)}). ` +
        "Use a Node that is installed for all users.",
    );
  }
  return status ?? 1;
}
