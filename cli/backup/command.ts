import type { Command } from "commander";
import { defaultDataDir, lazy, setting } from "../options.ts";

export function addBackupCommands(program: Command): void {
  program
    .command("backup <file>")
    .description("Save a server's database, files and CA in one new file. The server may be running.")
    .addOption(setting("--data-dir <folder>", "the server's data folder").default(defaultDataDir))
    .addOption(setting("--mongodb-uri <uri>", "the server's MongoDB, if it does not use the private one"))
    .action(lazy(async () => (await import("./handlers.ts")).backUpTo));

  program
    .command("restore <file>")
    .description("Fill a new data folder and an empty database from a backup.")
    .addOption(setting("--data-dir <folder>", "the new server's data folder").default(defaultDataDir))
    .addOption(setting("--mongodb-uri <uri>", "an empty database to use in place of the private one"))
    .action(lazy(async () => (await import("./handlers.ts")).restoreFrom));
}
