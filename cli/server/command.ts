import type { Command } from "commander";
import { defaultDataDir, duration, lazy, repeated, setting, wholeNumber } from "../options.ts";

function withServerFlags(command: Command): Command {
  const port = wholeNumber(0, 65_535);
  const options = [
    setting("--data-dir <folder>", "where the server keeps its CA and its private MongoDB").default(defaultDataDir),
    setting("--listen <address>", "the address to listen on; 0.0.0.0 lets other machines in").default("127.0.0.1"),
    setting("--port <port>", "the MQTT port").argParser(port).default(8883),
    setting("--http-port <port>", "the HTTP port").argParser(port).default(8443),
    setting("--advertise <name>", "a NAME or NAME:PORT by which hosts reach the server; may be repeated").argParser(
      repeated,
    ),
    setting("--mongodb-uri <uri>", "a MongoDB 8 to use in place of the private one"),
    setting("--registration <mode>", "what becomes of a host that joins without a token")
      .choices(["approve", "open", "closed"])
      .default("approve"),
    setting("--heartbeat-seconds <seconds>", "how often hosts report").argParser(wholeNumber(1, 86_400)).default(15),
    setting("--tokens-file <file>", "accept the one-time tokens in this file, one a line"),
    setting("--tokens-ttl <time>", "how long those last from when they are first read (default: 1d)").argParser(
      duration,
    ),
    setting("--keep-files <time>", "how long tasks' logs and files are kept (default: 30d)").argParser(duration),
    setting("--keep-tasks <time>", "how long finished tasks are kept (default: for ever)").argParser(duration),
    setting("--https-cert <file>", "your own certificate chain, shown to browsers on the HTTP port"),
    setting("--https-key <file>", "its private key"),
  ];
  for (const option of options) command.addOption(option);
  return command;
}

export function addServerCommands(program: Command): void {
  withServerFlags(program.command("up").description("Run a server, and an agent for this machine."))
    .addOption(setting("--config <file>", "the YAML file that describes this machine's devices"))
    .addOption(setting("--simulated", "add two simulated boards"))
    .action(lazy(async () => (await import("./up.ts")).up));

  withServerFlags(program.command("server").description("Run a server.")).action(
    lazy(async () => (await import("./serve.ts")).serve),
  );
}
