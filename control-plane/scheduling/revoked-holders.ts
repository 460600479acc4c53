import { setTimeout as sleep } from "node:timers/promises";
import type { HostStore } from "../model/host.ts";
import { unreportedAttempt } from "../model/work.ts";
import { unlockDevice } from "../model/work-changes.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { OpenTasks } from "./open-tasks.ts";

const CHECK_EVERY_MS = 5000;

/**
 * A lost task keeps its device until its host reports or claims again. A revoked host can do neither, so its lost tasks
 * are unlocked here. Otherwise they would stay in every server's memory, and in their keys' shares, for ever.
 */
export async function unlockRevokedHolders(
  tasks: OpenTasks,
  hosts: HostStore,
  handleError: ErrorHandler,
  stopped: AbortSignal,
): Promise<void> {
  while (!stopped.aborted) {
    try {
      const lost = [...tasks.holders()].filter(unreportedAttempt);
      const hostIds = lost.map((task) => unreportedAttempt(task)?.host_id as string);
      const filter = { _id: { $in: hostIds }, "state.admission": "revoked" };
      const revoked = new Set(lost.length > 0 ? await hosts.collection.distinct("_id", filter) : []);
      const abandoned = lost.filter((_, index) => revoked.has(hostIds[index] as string));
      await Promise.all(abandoned.map(({ _id }) => tasks.update(_id, unlockDevice)));
    } catch (error) {
      if (!stopped.aborted) handleError(error);
    }
    await sleep(CHECK_EVERY_MS, undefined, { ref: false });
  }
}
