import type { Command } from "commander";
import { lazy } from "../options.ts";
import { remoteCommand } from "../remote/flags.ts";

export function addCaCommand(program: Command): void {
  const ca = program.command("ca").description("Replace the fleet's certificate authority, with no downtime.");
  const actions = (): Promise<typeof import("./handlers.ts")> => import("./handlers.ts");

  remoteCommand(ca, "rotate", "Make a new CA, and hand it to hosts. The old one works until it is retired.").action(
    lazy(async () => (await actions()).rotate),
  );

  remoteCommand(ca, "status", "List the hosts, profiles and unspent tokens that still depend on the old CA.").action(
    lazy(async () => (await actions()).status),
  );

  remoteCommand(ca, "retire", "End the old CA for good. It refuses while a host or a server lacks the new one.")
    .option("--force", "cut off whatever lacks the new CA")
    .action(lazy(async () => (await actions()).retire));

  remoteCommand(ca, "profile", "Print this profile with the newest CA, on one line, for MUSTER_PROFILE.").action(
    lazy(async () => (await actions()).profile),
  );
}
