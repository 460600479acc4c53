import type { Concern } from "../../schemas/entities/monitoring.ts";
import { type Viewer, visibleTo } from "../model/operator.ts";
import type { Finding } from "../scheduling/recent-runs.ts";
import { nextTrialAt } from "../scheduling/suspicion.ts";
import type { TaskServices } from "../tasks/index.ts";
import { concernOf } from "./concerns.ts";

/** It leaves out the selector and the peers' names, which may be of pools that the reader cannot see. */
function describe(finding: Finding): string {
  const { deviceId, action, count, passing, running, failing } = finding;
  const peers = Object.entries({ passing, "still running": running, "failing too": failing })
    .filter(([, devices]) => devices > 0)
    .map(([doing, devices]) => `${devices} ${doing}`);
  const trialAt = nextTrialAt(finding);
  const trial =
    trialAt > Date.now() ? `until one trial at ${new Date(trialAt).toISOString()}` : "if its next run fails";
  return (
    `It failed its last ${count} runs of ${action}, unlike its peers (${peers.join(", ")}). ` +
    `Selectors pass it over ${trial}. See \`muster tasks list --device ${deviceId}\`. ` +
    `Once it is mended: \`muster devices release ${deviceId}\`.`
  );
}

/** The evidence against a device, if it is a suspect. */
export function describeSuspicion({ scheduler }: TaskServices, deviceId: string): string | undefined {
  const finding = scheduler.recentRuns.suspicionOf(deviceId);
  return finding && describe(finding);
}

/** The devices in service that keep failing what their peers do not, the longest streak first. */
export async function suspectDevices({ scheduler, devices }: TaskServices, viewer: Viewer): Promise<Concern[]> {
  const findings = scheduler.recentRuns.suspects().sort((one, other) => other.count - one.count);
  if (findings.length === 0) return [];
  const ids = findings.map(({ deviceId }) => deviceId);
  const inService = { _id: { $in: ids }, "state.admission": "enrolled", removed: { $exists: false } };
  const visible = devices.collection.find({ $and: [inService, ...visibleTo(viewer)] }, { projection: { name: 1 } });
  const names = new Map((await visible.toArray()).map(({ _id, name }) => [_id, name]));
  const examples = findings.flatMap((finding) => {
    const name = names.get(finding.deviceId);
    return name === undefined ? [] : { id: finding.deviceId, name, detail: describe(finding) };
  });
  const text = "failing work that others do not";
  return [concernOf({ concern: "suspect", kind: "device", severity: "warning", text }, examples)];
}
