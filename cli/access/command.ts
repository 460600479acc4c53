import { type Command, Option } from "commander";
import { defaultDataDir, duration, lazy, repeated, setting, wholeNumber } from "../options.ts";
import { remoteCommand, withRouteOptions } from "../remote/flags.ts";

export function addAccessCommands(program: Command): void {
  const keys = program.command("keys").alias("key").description("Make and manage the keys of people and CI jobs.");
  const actions = (): Promise<typeof import("./keys.ts")> => import("./keys.ts");

  withRouteOptions(
    remoteCommand(keys, "create <name>", "Make a key, and print its profile on one line, for MUSTER_PROFILE."),
  )
    .addOption(new Option("--role <role>", "what it may do").choices(["viewer", "runner", "admin"]).default("viewer"))
    .option("--pool <pool>", "confine it to this pool; may be repeated", repeated)
    .option("--ttl <time>", "end it after this long, such as 12h or 90d (default: never)", duration)
    .option("--share-logs", "let the runners of its pools read its tasks' logs, consoles and outputs")
    .option(
      "--max-priority <number>",
      "the highest priority it may give (default: 100, or 1000000 for an admin)",
      wholeNumber(0, 1_000_000),
    )
    .option(
      "--queue-share <percent>",
      "how much of the queue it may take (default: 10, or 50 for an admin)",
      wholeNumber(1, 80),
    )
    .action(lazy(async () => (await actions()).create));

  remoteCommand(keys, "list", "List keys. Their secrets are not stored, so they cannot be shown.")
    .option("--all", "include revoked and expired keys")
    .action(lazy(async () => (await actions()).list));

  remoteCommand(keys, "revoke <keys...>", "End keys for good, by name or id, and close their connections.").action(
    lazy(async () => (await actions()).revoke),
  );

  keys
    .command("recover")
    .description("Put a new admin key in a server's data folder, in place of a lost one.")
    .addOption(setting("--data-dir <folder>", "the server's data folder").default(defaultDataDir))
    .addOption(setting("--listen <address>", "the server's --listen, if admin.json is gone (default: 127.0.0.1)"))
    .addOption(
      setting("--port <port>", "the server's --port, if admin.json is gone (default: 8883)").argParser(
        wholeNumber(1, 65_535),
      ),
    )
    .action(lazy(async () => (await import("./recover.ts")).recover));

  remoteCommand(program, "audit", "List what keys have done, newest first.")
    .option("--by <key>", "only what this key did, by name or id")
    .option("--target <id>", "only what was done to the host, device, task, token or key with this id")
    .option("--search <words>", "only entries with every word in their operation, details, outcome, target or key")
    .option("--limit <number>", "how many entries", wholeNumber(1, 1_000_000), 50)
    .action(lazy(async () => (await import("./audit.ts")).audit));
}
