import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { pause } from "../../system/async.ts";
import { ignoring, isAbortOf, isSystemError, reportUnless } from "../../system/bugs.ts";
import type { WorkContext } from "./work-context.ts";

const LOOK_AGAIN_MS = 1000;
/** More than removing an attempt's folder gives back. */
const ROOM_BYTES = 64 * 1024;

async function hasRoom(site: WorkContext): Promise<boolean> {
  const workspace = site.newWorkspace();
  try {
    workspace.create();
    await writeFile(join(workspace.workDir, "room"), Buffer.alloc(ROOM_BYTES));
    return true;
  } catch (error) {
    reportUnless(error, isSystemError);
    return false;
  } finally {
    await workspace.remove().catch(ignoring(isSystemError));
  }
}

/**
 * Resolves once the state folder can be written, or the agent stops. A device that went on claiming meanwhile would
 * fail task after task, and end in a quarantine that outlasts the fault.
 */
export async function untilDiskHasRoom(site: WorkContext, deviceId: string): Promise<void> {
  if (await hasRoom(site)) return;
  site.log.error(`Device ${deviceId} takes no work until the state folder can be written. Free some space there.`);
  do await pause(LOOK_AGAIN_MS, site.stopping).catch(ignoring(isAbortOf(site.stopping)));
  while (!site.stopping.aborted && !(await hasRoom(site)));
}
