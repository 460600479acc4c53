import { type Command, Option } from "commander";
import { lazy, repeated, roleOption } from "../options.ts";
import { reservationOption } from "../remote/flags.ts";
import { queueCommand } from "../reserve/command.ts";

const HELP = `
The target is a selector, a device's name or id, or a reservation's id. It may start with USER@.
Without one, the device is that of MUSTER_RESERVATION. A command follows --.

For scp and rsync, put this in ~/.ssh/config, and call a device NAME.muster or ID.muster:
  Host *.muster
    ProxyCommand muster ssh --proxy %n`;

export function addSshCommand(program: Command): void {
  const proxy = new Option("--proxy", "as ssh's ProxyCommand: carry standard input and output to the service");
  queueCommand(program, "ssh [target] [command...]", "Log in to a device with your own ssh, or run a command on it.")
    .addOption(reservationOption())
    .addOption(roleOption())
    .option("-l, --user <name>", "the user to log in as")
    .option("-i, --identity <file>", "a private key; may be repeated", repeated)
    .option("-o, --option <option>", "an option of ssh_config, such as BatchMode=yes; may be repeated", repeated)
    .option("-t, --tty", "give the command a terminal")
    .option("--service <name>", "the device's service that speaks SSH", "ssh")
    .addOption(proxy.conflicts(["user", "identity", "option", "tty"]))
    .addHelpText("after", HELP)
    .action(lazy(async () => (await import("./ssh.ts")).ssh));
}
