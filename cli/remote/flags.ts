import { type Command, InvalidArgumentError, Option } from "commander";
import { setting, wholeNumber } from "../options.ts";

export interface RemoteFlags {
  profile?: string;
  dataDir?: string;
  json?: boolean;
}

export interface TargetFlags extends RemoteFlags {
  selector?: string;
  file?: string;
  yes?: boolean;
}

/** How the holder of a token or key is to reach the server. */
export interface RouteFlags {
  ingress?: { host: string; port: number };
  /** Overrides the server's advertised names or its HTTP port. */
  websocket?: true | { host?: string; port?: number };
}

function externalAddress(text: string): { host?: string; port?: number } {
  const port = wholeNumber(1, 65_535);
  if (/^\d+$/.test(text)) return { port: port(text) };
  const [, host, digits] = /^([\w.-]+|\[[0-9a-f:.]+\]):(\d+)$/i.exec(text) ?? [];
  if (digits && URL.canParse(`wss://${host}`)) return { host, port: port(digits) };
  throw new InvalidArgumentError("Give PORT or NAME:PORT, such as 443 or lab.example:443.");
}

function ingressAddress(text: string): { host?: string; port?: number } {
  if (/^([\w.-]*[a-z][\w.-]*|[\d.]{7,}|\[[0-9a-f:.]+\])(:\d+)?$/i.test(text) && URL.canParse(`https://${text}`))
    return externalAddress(/:\d+$/.test(text) ? text : `${text}:443`);
  throw new InvalidArgumentError("Give NAME or NAME:PORT, such as muster.example.com.");
}

export function withRouteOptions(command: Command): Command {
  const websocket = "for a network that passes only HTTPS: use the HTTP port, or a PORT or NAME:PORT that leads to it";
  const ingress =
    "go through a proxy at NAME or NAME:PORT that ends TLS, and trust the system's CAs in place of the pin";
  return command
    .addOption(new Option("--websocket [address]", websocket).argParser(externalAddress))
    .addOption(new Option("--ingress <address>", ingress).argParser(ingressAddress).conflicts("websocket"));
}

export function reservationOption(): Option {
  return setting("--reservation <id>", "work inside this reservation");
}

/** A subcommand that talks to a server. */
export function remoteCommand(parent: Command, nameAndArguments: string, description: string): Command {
  return parent
    .command(nameAndArguments)
    .description(description)
    .addOption(
      setting(
        "--profile <file>",
        "the server and key to use: a file, or a one-line profile (default: the local server's admin)",
      ),
    )
    .addOption(setting("--data-dir <folder>", "the local server's data folder, to find its admin's profile"))
    .addOption(setting("--json", "print JSON"));
}

/** A subcommand that acts on one thing, or on many. */
export function targetedCommand(parent: Command, nameAndArguments: string, description: string): Command {
  return remoteCommand(parent, nameAndArguments, description)
    .option("-l, --selector <selector>", "act on all whose labels match")
    .option("--file <file>", "act on those named in a file, one a line")
    .option("-y, --yes", "do not ask before acting on a selector's matches");
}
