import { type Command, Help, type Option } from "commander";

type Candidate = [word: string, description: string];

function bare(choices: string[] = []): Candidate[] {
  return choices.map((choice) => [choice, ""]);
}

/** What the last word could become, going by the command tree. With none, the shell offers files. */
export function candidatesFor(program: Command, words: string[]): Candidate[] {
  const help = new Help();
  const partial = words.at(-1) ?? "";
  let command = program;
  let awaitingValue: Option | undefined;
  for (const word of words.slice(0, -1)) {
    if (word === "--") return [];
    // Bash makes three words of --flag=value.
    if (word === "=") continue;
    const subcommand = command.commands.find((each) => [each.name(), ...each.aliases()].includes(word));
    if (subcommand && !awaitingValue) command = subcommand;
    awaitingValue = command.options.find(({ long, short, required }) => required && (word === long || word === short));
  }

  function all(): Candidate[] {
    if (awaitingValue) return bare(awaitingValue.argChoices);
    if (partial.startsWith("-")) return help.visibleOptions(command).map((each) => [each.long ?? "", each.description]);
    return [
      ...help.visibleCommands(command).map((each): Candidate => [each.name(), each.description()]),
      ...command.registeredArguments.flatMap(({ argChoices }) => bare(argChoices)),
    ];
  }
  return all().filter(([word]) => word.startsWith(partial));
}
