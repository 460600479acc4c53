import type { Controller } from "../../client/index.ts";
import { formatProfile } from "../../client/profile.ts";
import { Problem } from "../../schemas/errors.ts";
import type { CaDependent, CaStatus } from "../../schemas/operations/ca.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { collect, withController } from "../remote/requests.ts";
import { printTable, relativeTime } from "../remote/tables.ts";
import { counted, print, printJson, printToStderr } from "../terminal.ts";

type Report = CaStatus & Record<"hosts" | "profiles" | "tokens", CaDependent[]>;

const BEFORE_RETIREMENT: Record<CaDependent["reason"], string> = {
  offline: "Offline. It takes the new CA when it connects.",
  updating: "It takes the new CA at its next heartbeat. If it stays here, see its log.",
  agent_too_old: "Its agent cannot learn a new CA. Run the line from `muster installer --agent` on it.",
  old_profile: "Use its profile once. Replace one in a variable with what `muster ca profile` prints.",
  old_join_string: "Spend or cancel it, or put the new fingerprint in its join string.",
};
const REJOIN = "Cut off. Run `muster agent reset` on it, and join it with a recovery token.";
const AFTER_RETIREMENT: typeof BEFORE_RETIREMENT = {
  offline: REJOIN,
  updating: BEFORE_RETIREMENT.updating,
  agent_too_old: REJOIN,
  old_profile: "Not seen with the new CA. If it no longer connects, revoke it and make another.",
  old_join_string: "Cancel it, or put the new fingerprint in its join string.",
};

async function reportOn(controller: Controller, status: CaStatus): Promise<Report> {
  await controller.updateCa();
  const list = (kind: "hosts" | "keys" | "tokens"): Promise<CaDependent[]> =>
    collect(controller.list("ca/list", { kind }));
  const [hosts, profiles, tokens] = await Promise.all([list("hosts"), list("keys"), list("tokens")]);
  return { ...status, hosts, profiles, tokens };
}

function printFingerprints({ fingerprint, rotation }: CaStatus): void {
  print(`CA      ${fingerprint}${rotation ? `, made ${relativeTime(rotation.started_at)}` : ""}`);
  if (!rotation) return;
  const state = rotation.retired_at ? `retired ${relativeTime(rotation.retired_at)}` : "still in force";
  print(`Old CA  ${rotation.old_fingerprint}, ${state}`);
}

function printDependents({ rotation, servers_behind, hosts, profiles, tokens }: Report): void {
  const advice = rotation?.retired_at ? AFTER_RETIREMENT : BEFORE_RETIREMENT;
  const kinds = { host: hosts, profile: profiles, token: tokens };
  const rows = [
    ...servers_behind.map((id) => ({
      kind: "server",
      id,
      name: null,
      next: "It has not saved the new CA. See its log.",
    })),
    ...Object.entries(kinds).flatMap(([kind, items]) =>
      items.map((item) => ({ ...item, kind, next: advice[item.reason] })),
    ),
  ];
  const counts = Object.entries(kinds).map(([kind, items]) => counted(items.length, kind));
  print(rows.length > 0 ? `\nStill on the old CA: ${counts.join(", ")}.` : "\nNothing depends on the old CA.");
  if (rows.length === 0) return;
  printTable(rows, {
    KIND: ({ kind }) => kind,
    ID: ({ id }) => id,
    NAME: ({ name }) => name,
    NEXT: ({ next }) => next,
  });
}

export function rotate(flags: RemoteFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const result = await controller.request("ca/rotate", {});
    await controller.updateCa();
    if (flags.json) return printJson(result);
    print(
      result.started ? "Made a new CA. Hosts take it at their next heartbeat." : "A rotation is already under way.",
    );
    printFingerprints(result);
    print(
      "\nMake a new backup now: earlier ones lack the new CA. Then follow `muster ca status`, and `muster ca retire`.",
    );
  });
}

export function status(flags: RemoteFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const report = await reportOn(controller, await controller.request("ca/status", {}));
    if (flags.json) return printJson(report);
    printFingerprints(report);
    if (!report.rotation) return;
    printDependents(report);
    if (!report.rotation.retired_at && report.hosts.length + report.servers_behind.length === 0) {
      print("\nEvery host has the new CA. End the old one with `muster ca retire`.");
    }
  });
}

export function retire({ force, ...flags }: RemoteFlags & { force?: boolean }): Promise<void> {
  return withController(flags, async (controller) => {
    await controller.updateCa();
    if (controller.profile.outdated && !force) {
      throw new Problem("This profile holds the old CA, so retiring that would lock it out. Replace it first.");
    }
    const report = await reportOn(controller, await controller.request("ca/retire", { force }));
    if (flags.json) return printJson(report);
    printFingerprints(report);
    printDependents(report);
    print("\nGive the server's ca.pem to browsers, Prometheus and proxies that lack it, and make a new backup.");
  });
}

export function profile(flags: RemoteFlags): Promise<void> {
  const printProfile = async (controller: Controller): Promise<void> => {
    await controller.updateCa();
    const line = formatProfile(controller.profile);
    if (flags.json) return printJson({ profile: controller.profile, line });
    printToStderr("This profile is a secret. Put it wherever the old one is kept:\n");
    print(line);
  };
  return withController(flags, printProfile, { warnOfOldCa: false });
}
