import { MAIN } from "../../support/process.ts";
import type { Bench, Peer, PeerResult, Row, Scenario } from "./bench.ts";
import { Scope, scoped } from "./scope.ts";

const SCENARIO_LIMIT_MS = 600_000;
const PEER_LIMIT_MS = 240_000;

export interface RunOptions extends Pick<Bench, "sizes" | "mongod" | "profileDir"> {
  against?: string | undefined;
  peers: boolean;
  onRow(row: Row): void;
}

export interface Outcome {
  rows: Row[];
  skipped: string[];
  failed: string[];
}

/** Runs groups of named scenarios in order. One that fails does not stop the rest. */
export async function runScenarios(groups: [string, Scenario][][], options: RunOptions): Promise<Outcome> {
  const outcome: Outcome = { rows: [], skipped: [], failed: [] };

  async function attempt<T>(name: string, work: () => Promise<T>): Promise<T | undefined> {
    try {
      return await work();
    } catch (error) {
      console.error(`${name} failed:`, error);
      outcome.failed.push(`Failed: ${name} (${error.message.split("\n")[0]})`);
    }
  }

  async function runPeer(bench: Bench, { name, missing, run }: Peer): Promise<PeerResult | undefined> {
    if (!options.peers) return undefined;
    const remedy = missing?.(bench);
    if (remedy) return void outcome.skipped.push(`Skipped: ${name}. To install it: ${remedy}`);
    return attempt(name, async () => ({ name, figure: await scoped(PEER_LIMIT_MS, (scope) => run(bench, scope)) }));
  }

  for (const group of groups) {
    const groupScope = new Scope();
    const made = new Map();
    const bench: Bench = {
      against: undefined,
      ...options,
      main: MAIN,
      shared: (key, make) => made.get(key) ?? made.set(key, make(groupScope)).get(key),
      peer: (peer) => runPeer(bench, peer),
      report(work, figure, ...comparisons) {
        const row = { work, figure, comparisons: comparisons.filter((each) => each.with || !("with" in each)) };
        outcome.rows.push(row);
        options.onRow(row);
      },
    };
    for (const [name, scenario] of group) {
      const start = performance.now();
      await attempt(name, () => scoped(SCENARIO_LIMIT_MS, (scope) => scenario(bench, scope)));
      console.error(`${name} took ${((performance.now() - start) / 1000).toFixed(1)} s`);
    }
    await attempt("clean-up", () => groupScope.close());
  }
  return outcome;
}
