import { existsSync } from "node:fs";
import { rm } from "node:fs/promises";
import { Problem } from "../../schemas/errors.ts";
import { ignoring, isProblem } from "../../system/bugs.ts";
import { lockFolder } from "../../system/folder-lock.ts";
import { backUp, devicesPath, identityPath, readIdentity, writeIdentity } from "./file.ts";

export interface ResetOutcome {
  /** The host that this machine was, if the old identity could be read. */
  hostId?: string;
  /** The file that now holds the old identity. */
  backup?: string;
  /** The addresses of the server that the folder still knows. */
  urls?: string[];
}

/** Sets the identity aside, so that the next start joins as a new host. Refuses while an agent runs. */
export async function resetIdentity(stateDir: string): Promise<ResetOutcome> {
  if (!existsSync(identityPath(stateDir)) && !existsSync(devicesPath(stateDir))) {
    throw new Problem(`There is no identity in ${stateDir} to reset. Name the agent's folder with --state-dir.`);
  }
  const lock = lockFolder(stateDir, "agent", "--state-dir");
  try {
    // A file that cannot be read is one of the reasons to reset.
    const old = await readIdentity(stateDir).catch(ignoring(isProblem));
    if (old && "reset" in old) return { urls: old.server.urls };
    const backup = await backUp(identityPath(stateDir));
    // The devices go first: a crash here leaves the old identity, which can enroll them again.
    await backUp(devicesPath(stateDir));
    await rm(devicesPath(stateDir), { force: true });
    if (old) await writeIdentity(stateDir, { reset: true, server: old.server });
    else await rm(identityPath(stateDir), { force: true });
    return { hostId: old?.host_id, backup, urls: old?.server.urls };
  } finally {
    lock.release();
  }
}
