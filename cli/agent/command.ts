import type { Command, Option } from "commander";
import type { Labels } from "../../schemas/fields.ts";
import { defaultStateDir, keyValue, setting } from "../options.ts";
import { addScanCommand } from "./scan-command.ts";

export interface AgentFlags {
  stateDir: string;
  join?: string;
  config?: string;
  name?: string;
  label?: Labels;
  simulated?: boolean;
  sameHost?: boolean;
}

export type DoctorFlags = Pick<AgentFlags, "stateDir" | "join" | "config"> & { json?: boolean };

const stateDir = (): Option =>
  setting("--state-dir <folder>", "where the agent keeps its identity").default(defaultStateDir);
const join = (): Option => setting("--join <string>", "the join string from `muster token create`");
const config = (): Option => setting("--config <file>", "the YAML file that describes this host's devices");

/** Commander gives `agent` each flag that it knows, even after a subcommand's name. This passes them on. */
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
    .addOption(setting("--name <name>", "the name that the host joins under (default: its hostname)"))
    .addOption(setting("--label <key=value>", "a label that the host joins with; may be repeated").argParser(keyValue))
    .addOption(setting("--simulated", "add two simulated boards"))
    .addOption(setting("--same-host", "confirm that this is the same host, though its hardware has changed"))
    .hook("preSubcommand", handDownFlags)
    .action(async (flags: AgentFlags) => (await import("./run.ts")).run(flags));

  agent
    .command("reset")
    .description("Set this machine's identity aside, so that it next joins as a new host.")
    .addOption(stateDir())
    .action(async (flags: Pick<AgentFlags, "stateDir">) => (await import("./reset.ts")).reset(flags.stateDir));

  agent
    .command("doctor")
    .description("Check the clock, the state folder, port permissions and the way to the server.")
    .addOption(stateDir())
    .addOption(join())
    .addOption(config())
    .addOption(setting("--json", "print the findings as JSON"))
    .action(async (flags: DoctorFlags) => (await import("./doctor.ts")).doctor(flags));

  addScanCommand(agent);
}
