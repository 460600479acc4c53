import { type Command, Option } from "commander";
import { defaultStateDir, duration, keyValue, lazy, setting } from "../options.ts";

const stateDir = (): Option =>
  setting("--state-dir <folder>", "where the agent keeps its identity").default(defaultStateDir);
const join = (): Option => setting("--join <string>", "the join string from `muster token create`");
const config = (): Option => setting("--config <file>", "the YAML file that describes this host's devices");
const name = (): Option => setting("--name <name>", "the name that the host joins under (default: its hostname)");
const label = (): Option =>
  setting("--label <key=value>", "a label that the host joins with; may be repeated").argParser(keyValue);
const simulated = (): Option => setting("--simulated", "add two simulated boards");

/** Commander gives `agent` each flag that it knows, even after a subcommand's name. This passes them to it. */
function handDownFlags(agent: Command, subcommand: Command): void {
  for (const option of agent.options) {
    const key = option.attributeName();
    if (agent.getOptionValueSource(key) !== "cli") continue;
    if (!subcommand.options.some(({ long }) => long === option.long)) {
      subcommand.error(`error: unknown option '${option.long}'`);
    }
    subcommand.setOptionValueWithSource(key, agent.getOptionValue(key), "cli");
  }
}

export function addAgentCommand(program: Command): void {
  const agent = program
    .command("agent")
    .description("Join this machine to a server, and keep it and its devices in the fleet.")
    .addOption(stateDir())
    .addOption(join())
    .addOption(config())
    .addOption(name())
    .addOption(label())
    .addOption(simulated())
    .addOption(setting("--same-host", "confirm that this is the same host, though its hardware has changed"))
    .hook("preSubcommand", handDownFlags)
    .action(lazy(async () => (await import("./run.ts")).run));

  agent
    .command("reset")
    .description("Set this machine's identity aside, so that it next joins as a new host.")
    .addOption(stateDir())
    .action(lazy(async () => (await import("./reset.ts")).reset));

  agent
    .command("doctor")
    .description("Check the clock, the state folder, isolation, port permissions and the way to the server.")
    .addOption(stateDir())
    .addOption(join())
    .addOption(config())
    .addOption(setting("--json", "print the findings as JSON"))
    .action(lazy(async () => (await import("./doctor.ts")).doctor));

  agent
    .command("install")
    .description("Run the agent as a systemd service, with its own user and the config /etc/muster/agent.yaml.")
    .addOption(join())
    .addOption(setting("--join-file <file>", "a file that holds the join string, which keeps it out of `ps`"))
    .addOption(name())
    .addOption(label())
    .addOption(simulated())
    .addOption(setting("--root <folder>", "install in the system that is mounted here, and start nothing"))
    .addOption(setting("--print", "print the unit, the user and the udev rule, and change nothing"))
    .action(lazy(async () => (await import("./install.ts")).install));

  agent
    .command("upgrade")
    .description("Give this machine's agent the server's version, once its work has ended. It goes back if that fails.")
    .addOption(setting("--state-dir <folder>", "the agent's state folder (default: the service's, or the usual one)"))
    .addOption(
      setting("--trial-time <time>", "how long the new agent has to come online")
        .argParser(duration)
        .default(120_000, "2m"),
    )
    .addOption(new Option("--requested", "do only what the server has asked for, if the config allows it").hideHelp())
    .addOption(config().hideHelp())
    .action(lazy(async () => (await import("./upgrade.ts")).upgrade));

  agent
    .command("setup", { hidden: true })
    .addOption(stateDir())
    .addOption(join())
    .addOption(config())
    .addOption(name())
    .addOption(label())
    .addOption(simulated())
    .action(lazy(async () => (await import("./setup.ts")).setup));

  agent
    .command("take-join <folders...>")
    .description("Move a muster-join.txt from these folders into the state folder. The service does so at each start.")
    .addOption(stateDir())
    .action(lazy(async () => (await import("./join-file.ts")).takeJoin));

  agent
    .command("save-join", { hidden: true })
    .addOption(stateDir())
    .action(lazy(async () => (await import("./join-file.ts")).saveJoin));

  agent
    .command("scan")
    .description("Show what is attached, and the identity that each device gets. It needs no server.")
    .addOption(stateDir())
    .addOption(config())
    .addOption(setting("--json", "print the findings as JSON"))
    .action(lazy(async () => (await import("./scan.ts")).scan));
}
