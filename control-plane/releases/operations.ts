import { randomUUID } from "node:crypto";
import { reinstallAdvice } from "../../schemas/entities/upgrade.ts";
import { MusterError } from "../../schemas/errors.ts";
import { release } from "../../system/version.ts";
import { type HostRecord, hostView, refuseIfRevoked } from "../model/host.ts";
import { openUpgradeRequest } from "../model/host-upgrade.ts";
import { askedBy, historyNote } from "../model/lifecycle.ts";
import type { Operator } from "../model/operator.ts";
import type { Handlers } from "../requests/routes.ts";
import type { Change } from "../storage/entity.ts";
import type { TaskServices } from "../tasks/index.ts";
import { installerSha256 } from "./served-release.ts";

function requestUpgrade(host: HostRecord, operator: Operator): Change<HostRecord> | undefined {
  refuseIfRevoked(host);
  if ((openUpgradeRequest(host.upgrade)?.version ?? host.agent_version) === release.version) return undefined;
  if (!host.upgrade?.allowed) {
    const advice =
      reinstallAdvice(host.agent_version) ??
      "Set `remote_upgrade: true` in its config, or run `muster agent upgrade` on it.";
    throw new MusterError("conflict", `Host ${host._id} does not allow upgrades. ${advice}`);
  }
  if (host.state.presence !== "online") {
    throw new MusterError("conflict", `Host ${host._id} is offline. Upgrade it once it is back.`);
  }
  const { by } = askedBy(operator);
  return {
    upgrade: { allowed: true, request: { ...release, id: randomUUID() } },
    history: [
      historyNote(host.state.admission, "request_upgrade", { cause: `asked for version ${release.version}`, by }),
    ],
  };
}

function cancelUpgrade({ upgrade, state }: HostRecord, operator: Operator): Change<HostRecord> | undefined {
  if (!upgrade?.request) return undefined;
  return {
    upgrade: upgrade.allowed && { allowed: true },
    history: [historyNote(state.admission, "cancel_upgrade", askedBy(operator))],
  };
}

/** What operators need to install and upgrade agents. */
export function upgradeOperations({ hosts, devices, tasks }: TaskServices) {
  return {
    "server/release": () => ({ ...release, installer_sha256: installerSha256 }),
    "hosts/upgrade": async ({ host_id, version = release.version }, operator) => {
      if (version !== release.version) {
        const advice = "Upgrade every server first.";
        throw new MusterError("conflict", `This server runs version ${release.version}, not ${version}. ${advice}`);
      }
      return hostView(await hosts.update(host_id, (host) => requestUpgrade(host, operator)));
    },
    "hosts/cancel-upgrade": async ({ host_id }, operator) =>
      hostView(await hosts.update(host_id, (host) => cancelUpgrade(host, operator))),
    "hosts/work": async ({ host_id }) => {
      await hosts.get(host_id);
      const deviceIds = await devices.collection.distinct("_id", { host_id });
      const holding = { held_devices: { $in: deviceIds } };
      const uploading = { upload_expires_at: { $exists: true }, "attempts.host_id": host_id };
      return { unfinished: await tasks.store.collection.countDocuments({ $or: [holding, uploading] }) };
    },
  } satisfies Partial<Handlers<"controller", Operator>>;
}
