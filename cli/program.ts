import { Command, CommanderError } from "commander";
import { Problem } from "../schemas/errors.ts";
import { logBugsWith, nameSourcesWith, reportBug } from "../system/bugs.ts";
import { allowHeapRoom } from "../system/heap-room.ts";
import { version } from "../system/version.ts";
import { addAccessCommands } from "./access/command.ts";
import { addAgentCommand } from "./agent/command.ts";
import { addApiCommand } from "./api/command.ts";
import { addBackupCommands } from "./backup/command.ts";
import { sourceNamer } from "./bundle-sources.ts";
import { addCaCommand } from "./ca/command.ts";
import type { CachingLoader } from "./code-cache.ts";
import { addCompletionCommands } from "./completion/command.ts";
import { addDevicesCommand } from "./devices/command.ts";
import { exitCodeFor, LAB_FAULT_EXIT_CODE, USAGE_EXIT_CODE } from "./exit-codes.ts";
import { addHostsCommand } from "./hosts/command.ts";
import { addMonitoringCommands } from "./monitoring/command.ts";
import { addPowerCommand } from "./power/command.ts";
import { addReservationCommands } from "./reserve/command.ts";
import { addRunCommand } from "./run/command.ts";
import { addServerCommands } from "./server/command.ts";
import { addSimulateCommand } from "./simulate/command.ts";
import { addSshCommand } from "./ssh/command.ts";
import { exitSoon } from "./stop-signal.ts";
import { addTasksCommand } from "./tasks/command.ts";
import { escapeControlsInLines, printToStderr } from "./terminal.ts";
import { addTokenCommand } from "./tokens/command.ts";

logBugsWith(({ message, stack }) =>
  process.stderr.write(escapeControlsInLines(`muster: ${message}\n${stack ? `${stack}\n` : ""}`)),
);
// Unhandled rejections come here too. Memory may be wrong after either, and a new process rebuilds it from what is stored.
process.on("uncaughtException", (error) => {
  reportBug(error);
  process.exit(LAB_FAULT_EXIT_CODE);
});

// Command files only declare flags. Each action imports what it runs, so that a command loads no other's code.
const program = new Command("muster")
  .description("A control plane for edge hosts and the USB and serial devices plugged into them.")
  .version(version)
  .showHelpAfterError("Add --help to see what this command takes.")
  .exitOverride();

/** In the order of the help, each with the names of the commands that it declares. */
const groups: [(program: Command) => void, string[]][] = [
  [addServerCommands, ["up", "server"]],
  [addBackupCommands, ["backup", "restore"]],
  [addAgentCommand, ["agent"]],
  [addTokenCommand, ["token", "installer"]],
  [addHostsCommand, ["hosts"]],
  [addDevicesCommand, ["devices"]],
  [addRunCommand, ["run"]],
  [addTasksCommand, ["tasks"]],
  [addReservationCommands, ["reserve", "session", "pytest-plugin", "console", "forward", "reservations"]],
  [addSshCommand, ["ssh"]],
  [addPowerCommand, ["power"]],
  [addMonitoringCommands, ["dashboard", "status", "stats", "inspect", "watch"]],
  [addAccessCommands, ["keys", "audit"]],
  [addCaCommand, ["ca"]],
  [addSimulateCommand, ["simulate"]],
  [addApiCommand, ["api"]],
  [addCompletionCommands, []],
];
// Declaring them all takes several milliseconds. Only help, completion, an alias or an unknown word needs that.
const named = groups.find(([, names]) => names.includes(process.argv[2] as string));
for (const [add] of named ? [named] : groups) add(program);

export async function main(loader: CachingLoader): Promise<void> {
  nameSourcesWith(sourceNamer((name) => loader.textOf(name)));
  allowHeapRoom();
  // The code that is worth keeping is that of a command which has done its work, and not of its help.
  program.hook("postAction", () => {
    if (!process.exitCode) loader.save();
  });
  try {
    await program.parseAsync();
  } catch (error) {
    if (error instanceof CommanderError) process.exitCode = error.exitCode === 0 ? 0 : USAGE_EXIT_CODE;
    else if (error instanceof Problem) {
      printToStderr(`muster: ${error.message}`);
      process.exitCode = exitCodeFor(error);
    } else throw error;
  }
  exitSoon();
}
