import { type Command, Option } from "commander";
import { lazy, wholeNumber } from "../options.ts";
import { remoteCommand, type TargetFlags, targetedCommand } from "../remote/flags.ts";
import type { HostChange } from "./handlers.ts";

const changes: Record<HostChange, string> = {
  approve: "Admit pending hosts. A pending host is named by its id, never by a name that it chose.",
  drain: "Give hosts no new work. What is running is finished.",
  resume: "Give draining hosts work again.",
  revoke: "Cut hosts off for good. Their records are kept.",
  rotate: "Have hosts replace their secrets, now or when they next connect.",
};

export function addHostsCommand(program: Command): void {
  const hosts = program.command("hosts").alias("host").description("See and manage the fleet's machines.");
  const actions = (): Promise<typeof import("./handlers.ts")> => import("./handlers.ts");

  remoteCommand(hosts, "list", "List hosts.")
    .option("-l, --selector <selector>", "only those whose labels match, such as site=berlin")
    .option("--search <words>", "only those with every word in their name, id, serial, address or labels")
    .addOption(
      new Option("--state <state>", "only those in this state").choices(["pending", "active", "draining", "revoked"]),
    )
    .action(lazy(async () => (await actions()).list));

  remoteCommand(hosts, "show <host>", "Show a host, by name, id or the start of its id.").action(
    lazy(async () => (await actions()).show),
  );

  targetedCommand(hosts, "label <hosts-and-labels...>", "Set labels as key=value, or remove them as key-.").action(
    lazy(async () => (await actions()).label),
  );

  for (const [verb, description] of Object.entries(changes)) {
    const command = targetedCommand(hosts, `${verb} [hosts...]`, description);
    if (verb === "drain") command.option("--wait", "return once their tasks, reservations and uploads have ended");
    command.action(async (references: string[], flags: TargetFlags) =>
      (await actions()).change(verb as HostChange, references, flags),
    );
  }

  targetedCommand(
    hosts,
    "upgrade [selector-or-hosts...]",
    "Give hosts the server's version, where their configs allow it. It stops at a failure.",
  )
    .option(
      "--at-once <number>",
      "how many to upgrade at a time, after the first has succeeded",
      wholeNumber(1, 1000),
      3,
    )
    .option("--cancel", "call their upgrades off, unless the new agent has started, and forget those that failed")
    .action(lazy(async () => (await import("./rollout.ts")).upgrade));
}
