import { resolve } from "node:path";
import { Argument, Command } from "commander";
import { describeMachine } from "./harness/machine.ts";
import { startMongod } from "./harness/mongod.ts";
import { topFunctions } from "./harness/profile.ts";
import { runScenarios } from "./harness/run.ts";
import { Scope } from "./harness/scope.ts";
import { formatRow, formatTable } from "./harness/table.ts";
import { scenarioGroups } from "./scenarios/index.ts";
import { fullSizes, smokeSizes } from "./sizes.ts";

async function bench(names: string[], { smoke, peers, markdown, profile, against }): Promise<void> {
  const chosen = scenarioGroups.map((group) =>
    Object.entries(group).filter(([name]) => names.length === 0 || names.includes(name)),
  );
  const scope = new Scope();
  try {
    const mongod = await startMongod(scope);
    const machine = describeMachine(mongod.version, peers);
    const { rows, skipped, failed } = await runScenarios(chosen, {
      sizes: smoke ? smokeSizes : fullSizes,
      mongod,
      peers,
      profileDir: profile && fromCaller(profile),
      against: against && fromCaller(against),
      onRow: (row) => console.error(formatRow(row)),
    });
    const caveats = [
      ...(smoke ? ["These are smoke sizes, so the figures mean nothing."] : []),
      ...(profile ? [`The profiler slowed Muster. Its profiles are in ${profile}.`] : []),
    ];
    const notes = [...machine, ...caveats, ...skipped, ...failed].map((note) => (markdown ? `- ${note}` : note));
    console.log(`\n${formatTable(rows, markdown)}\n\n${notes.join("\n")}`);
    if (failed.length > 0) process.exitCode = 1;
  } finally {
    await scope.close();
  }
}

/** npm runs scripts in the package's folder. */
function fromCaller(path: string): string {
  return resolve(process.env.INIT_CWD ?? ".", path);
}

// Leaving by `exit` lets the test harness end its children and remove its folders.
process.on("SIGINT", () => process.exit(130));
// Debian keeps Mosquitto where an ordinary user's PATH does not look.
process.env.PATH += ":/usr/sbin";

const program = new Command("npm run bench --")
  .description("Time Muster beside its peers, on loopback. docs/performance.md gives the method.")
  .addArgument(new Argument("[scenarios...]", "all by default").choices(scenarioGroups.flatMap(Object.keys)))
  .option("--smoke", "use tiny sizes, to see that everything works")
  .option("--no-peers", "time Muster alone")
  .option("--against <folder>", "another checkout, already built, to time beside this one")
  .option("--markdown", "print the table as Markdown")
  .option("--profile <folder>", "save a CPU profile of the server for each measured phase")
  .option("--top <profiles...>", "print the functions with the most self time in these profiles, and run nothing")
  .parse();

const flags = program.opts();
if (flags.top) console.log(flags.top.map(fromCaller).map(topFunctions).join("\n\n"));
else if (process.platform === "linux") await bench(program.args, flags);
else program.error("The benchmark reads CPU time and memory from /proc, so it needs Linux.");
