import { type Command, Option } from "commander";
import { duration, keyValue, lazy, wholeNumber } from "../options.ts";
import { remoteCommand, withRouteOptions } from "../remote/flags.ts";

function withTerms(command: Command): Command {
  return command
    .option("--ttl <time>", "how long it stays valid, such as 30m or 7d (default: 1d)", duration)
    .option("--label <key=value>", "a label to stamp on the host; may be repeated", keyValue);
}

export function addTokenCommand(program: Command): void {
  const token = program.command("token").alias("tokens").description("Make and manage one-time tokens for joining.");
  const actions = (): Promise<typeof import("./handlers.ts")> => import("./handlers.ts");

  withRouteOptions(
    withTerms(
      remoteCommand(
        token,
        "create",
        "Make a token, and print the line that installs Muster on a machine and joins it.",
      ),
    ),
  )
    .option("--count <number>", "make this many, and print one join string a line", wholeNumber(1, 100_000))
    .addOption(new Option("--recover <host>", "give a reimaged machine this host's id and devices").conflicts("count"))
    .action(lazy(async () => (await actions()).create));

  withTerms(remoteCommand(token, "import <file>", "Accept tokens that were made elsewhere, one a line.")).action(
    lazy(async () => (await actions()).importFile),
  );

  withRouteOptions(
    remoteCommand(token, "join-string", "Print the join string with no token, to register with or to add /TOKEN to."),
  ).action(lazy(async () => (await actions()).joinString));

  remoteCommand(token, "list", "List tokens. Their secrets are not stored, so they cannot be shown.")
    .addOption(
      new Option("--state <state>", "only those in this state").choices(["unused", "used", "expired", "cancelled"]),
    )
    .action(lazy(async () => (await actions()).list));

  remoteCommand(token, "cancel <tokens...>", "End unused tokens, by id or the start of it.").action(
    lazy(async () => (await actions()).cancel),
  );

  withRouteOptions(
    remoteCommand(program, "installer", "Print the line that installs this command from the server, with no token."),
  )
    .option("--agent", "also run the agent, on a host that has joined or is to register")
    .action(lazy(async () => (await actions()).installer));
}
