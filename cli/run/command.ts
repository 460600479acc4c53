import { type Command, Option } from "commander";
import { limits } from "../../schemas/limits.ts";
import { duration, keyValue, lazy, roleOption, wholeNumber } from "../options.ts";
import { remoteCommand, reservationOption } from "../remote/flags.ts";

const EXIT_CODES = `
Exit code: the action's own; 124 if it timed out; 125 for a fault of the lab or of Muster, such as no
matching device; 126 if the host refused the parameters; 130 if it was cancelled.`;

export function addRunCommand(program: Command): void {
  remoteCommand(program, "run <action> [argv...]", "Run an action on a matching device, with live output.")
    .option("--on <selector>", "any device whose labels match, such as board=esp32")
    .addOption(new Option("--device <device>", "this device, by name or id").conflicts(["on", "all"]))
    .addOption(reservationOption())
    .addOption(roleOption())
    .option("--param <name=value>", "a parameter of the action; may be repeated", keyValue)
    .option("--file <name=path>", "a file for the action; may be repeated", keyValue)
    .option("--out <folder>", "where to save the files that the action produces")
    .option("--label <key=value>", "a label to find the task by; may be repeated", keyValue)
    .option("--priority <number>", "higher goes first (default: 0)", wholeNumber(-1_000_000, 1_000_000))
    .option("--attempts <number>", "tries, if the lab fails it (default: 1)", wholeNumber(1, limits.attempts))
    .option("--timeout <time>", "the longest that an attempt may take", duration)
    .option("--start-within <time>", "give up if no device has taken it by then", duration)
    .option("--lease <time>", "how long its host, or this command, may be silent (default: 60s and 45s)", duration)
    .option("--key <text>", "an idempotency key: the same command again follows the same task")
    .option("--wait", "wait for a device even if none that is enrolled matches; with --all, for those that are offline")
    .addOption(new Option("--detach", "print the task's id, and leave it to run").conflicts(["out", "all"]))
    .option("--all", "run once on every match")
    .option("--parallel <number>", "with --all: how many at once (default: 8)", wholeNumber(1, 1000))
    .option("--max-failures <number>", "with --all: start no more after this many have failed", wholeNumber(1, 1e9))
    .addHelpText("after", EXIT_CODES)
    .action(lazy(async () => (await import("./run.ts")).run));
}
