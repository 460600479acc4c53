import type { Concern } from "../../schemas/entities/monitoring.ts";
import { reinstallAdvice } from "../../schemas/entities/upgrade.ts";
import { version } from "../../system/version.ts";
import type { Viewer } from "../model/operator.ts";
import type { TaskServices } from "../tasks/index.ts";
import { storedConcern } from "./concerns.ts";

/** A version names a build, so it can only be told to differ from the server's. */
export function upgradeConcerns({ hosts }: TaskServices, viewer: Viewer): Promise<Concern[]> {
  const inFleet = { "state.admission": { $in: ["active", "draining"] } };
  const differs = { $or: [{ agent_version: { $lt: version } }, { agent_version: { $gt: version } }] };
  const advice = "Run `muster hosts upgrade`, or `muster agent upgrade` on the host.";
  return Promise.all([
    storedConcern(
      { concern: "failed_upgrades", kind: "host", severity: "error", text: "whose upgrade failed" },
      hosts,
      viewer,
      { ...inFleet, "upgrade.failure": { $exists: true } },
      (host) => host.upgrade?.failure ?? "",
    ),
    storedConcern(
      { concern: "outdated_agents", kind: "host", severity: "notice", text: `not on the server's version, ${version}` },
      hosts,
      viewer,
      { ...inFleet, ...differs },
      (host) => `It runs ${host.agent_version}. ${reinstallAdvice(host.agent_version) ?? advice}`,
    ),
  ]);
}
