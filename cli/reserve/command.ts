import { type Command, Option } from "commander";
import { duration, keyValue, lazy, repeated, roleOption, wholeNumber } from "../options.ts";
import { remoteCommand, reservationOption } from "../remote/flags.ts";

const TARGET = "\nThe target is a selector, such as board=esp32, or a device's name or id";

function shareOption(port: string): Option {
  return new Option("--share", `let anyone who can reach ${port} use it, not only this user`);
}

function uartOption(): Option {
  return new Option("--uart <name>", "which serial port, if the device has several");
}

export function queueCommand(program: Command, nameAndArguments: string, description: string): Command {
  return remoteCommand(program, nameAndArguments, description)
    .option("--priority <number>", "higher goes first (default: 0)", wholeNumber(-1_000_000, 1_000_000))
    .option("--start-within <time>", "give up if no device is free by then", duration)
    .option("--lease <time>", "how long its host, or this command, may be silent (default: 60s and 45s)", duration)
    .option("--no-keep-console", "do not store what the device prints with the reservation")
    .option("--wait", "wait for a device even if none that is enrolled matches");
}

function holdingCommand(program: Command, nameAndArguments: string, description: string): Command {
  return queueCommand(program, nameAndArguments, description)
    .option(
      "--as <role:target>",
      "in place of the target: a device for this role; repeat it to get all or none",
      repeated,
    )
    .option("--same-host", "with --as: the devices must be on one host")
    .option("--same <label>", "with --as: the devices must have this label, with one value")
    .addOption(uartOption())
    .option("--label <key=value>", "a label to find the reservation by; may be repeated", keyValue);
}

export function addReservationCommands(program: Command): void {
  holdingCommand(program, "reserve [target] [command...]", "Hold devices for a time, for one command, or until Ctrl-C.")
    .option("--for <time>", "keep it this long, such as 30m; with a command, at most this long", duration)
    .option("--labgrid", "give the command a labgrid environment with the devices' console, power and SSH")
    .addOption(shareOption("MUSTER_SERIAL_URL"))
    .addHelpText(
      "after",
      `${TARGET}.\nA command follows --. It gets MUSTER_RESERVATION and MUSTER_SERIAL_URL.\nWith --as tx:TARGET, it gets MUSTER_TX_SERIAL_URL and so on.`,
    )
    .action(lazy(async () => (await import("./reserve.ts")).reserve));

  holdingCommand(program, "session [target]", "Hold devices for a test framework, which sends requests as JSON lines.")
    .addOption(reservationOption())
    .option("--for <time>", "keep it at most this long, such as 30m", duration)
    .option("--shared-id <id>", "no limit on waiting applies while another session with this id holds a device")
    .addHelpText("after", `${TARGET}.\nThe session ends with its standard input.`)
    .action(lazy(async () => (await import("./session/session.ts")).session));

  program
    .command("pytest-plugin")
    .description('Print the folder of the pytest plugin, for: pip install "$(muster pytest-plugin)"')
    .action(lazy(async () => (await import("./session/plugin-folder.ts")).printPluginFolder));

  queueCommand(program, "console [target]", "Open a device's serial console. Ctrl-] opens its menu.")
    .addOption(reservationOption())
    .addOption(roleOption())
    .addOption(uartOption())
    .option("--baud <rate>", "instead of the rate in the host's config", wholeNumber(50, 50_000_000))
    .option("--no-replay", "leave out the output from before this command")
    .option("--log <file>", "append the output to a file, with the time of each line")
    .addOption(
      new Option("--until <pattern>", "leave once the output since the last action began matches").conflicts("serve"),
    )
    .option("--serve <url>", "offer the port to other programs, at rfc2217://127.0.0.1:PORT or socket://127.0.0.1:PORT")
    .addOption(shareOption("the port of --serve"))
    .addHelpText("after", `${TARGET}, or a reservation's id.`)
    .action(lazy(async () => (await import("./console/console.ts")).openConsole));

  remoteCommand(
    program,
    "forward [service-or-task]",
    "Reach a service of the reserved device, or a running action's port.",
  )
    .addOption(reservationOption())
    .addOption(roleOption())
    .option("--port <number>", "the port to listen on here; 0 is any that is free", wholeNumber(0, 65_535), 0)
    .option("--bind <address>", "the address to listen on here (default: 127.0.0.1); beyond loopback it needs --share")
    .addOption(shareOption("the port"))
    .action(lazy(async () => (await import("./forward.ts")).forward));

  const reservations = program.command("reservations").alias("reservation").description("See and end reservations.");
  const actions = (): Promise<typeof import("./handlers.ts")> => import("./handlers.ts");
  remoteCommand(reservations, "list", "List who holds what, until when, and who is waiting.").action(
    lazy(async () => (await actions()).list),
  );
  remoteCommand(reservations, "extend [target]", "Keep a reservation longer. Name it, or its device.")
    .addOption(reservationOption())
    .requiredOption("--for <time>", "until at least this long from now", duration)
    .action(lazy(async () => (await actions()).extend));
  remoteCommand(reservations, "release [target]", "End a reservation. Name it, or its device.")
    .addOption(reservationOption())
    .option("--take-back", "as an admin, end a reservation of another key")
    .action(lazy(async () => (await actions()).release));
}
