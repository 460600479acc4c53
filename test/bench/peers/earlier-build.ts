import { join } from "node:path";
import type { Bench, Peer } from "../harness/bench.ts";

/** The same work on the build that `--against` names: its server, agent and command. */
export function earlierBuild(run: Peer["run"]): Peer {
  return {
    name: "The earlier build",
    missing: ({ against }: Bench) => (against ? undefined : "build another checkout, and name it with --against"),
    run: (bench, scope) =>
      run({ ...bench, main: join(bench.against, "dist/cli/main.js"), profileDir: undefined }, scope),
  };
}
