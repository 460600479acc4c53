import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { pause } from "../../system/async.ts";
import { ignoring, isAbortOf, isSystemError, reportUnless } from "../../system/bugs.ts";
import type { WorkContext } from "./work-context.ts";

const POLL_MS = 1000;
/** More than is freed by removing an attempt's folder. */
const ROOM_BYTES = 64 * 1024;

async function hasRoom(work: WorkContext): Promise<boolean> {
  const workspace = work.newWorkspace();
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
export async function untilDiskHasRoom(work: WorkContext, deviceId: string): Promise<void> {
  if (await hasRoom(work)) return;
  work.log.error(`Device ${deviceId} takes no work until the state folder can be written. Free some space there.`);
  do await pause(POLL_MS, work.stopping).catch(ignoring(isAbortOf(work.stopping)));
  while (!work.stopping.aborted && !(await hasRoom(work)));
}
