import { Argument, type Command } from "commander";
import { print } from "../terminal.ts";
import type { Shell } from "./scripts.ts";

export function addCompletionCommands(program: Command): void {
  program
    .command("completion")
    .description("Print the script that completes muster's commands in a shell.")
    .addArgument(new Argument("<shell>").choices(["bash", "zsh", "fish"]))
    .action(async (shell: Shell) => print((await import("./scripts.ts")).scripts[shell]));

  // What those scripts call, with the words typed so far. It prints a candidate, a tab and a description a line.
  program.command("__complete [words...]", { hidden: true }).action(async (words: string[]) => {
    const { candidatesFor } = await import("./candidates.ts");
    for (const [word, description] of candidatesFor(program, words)) print(`${word}\t${description}`);
  });
}
