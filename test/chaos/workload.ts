import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "../../client/index.ts";
import { LINGERING } from "./actions.ts";
import { eventually, history, note } from "./history.ts";
import { seededRandom } from "./seeded-random.ts";

const LEASE_MS = 4000;
/** For each controller: its pause between tasks, and how many of its submissions may be unanswered. */
const PACE_MS = 200;
const MOST_UNANSWERED = 20;
/** Controllers hold back while this many tasks are unfinished, so that a slow machine gathers no backlog. */
const MOST_UNFINISHED = 50;
/** Some are codes that `muster run` also gives for reasons of its own. */
const EXIT_CODES = [1, 2, 3, 124, 125, 126, 130, 255];

export const UNFINISHED = { ended_at: { $exists: false } };

/** The fleet's ordinary life: agents that join, and controllers that submit, all through the relays. */
export function workloadOn({ seed, nodes, groups, profile, db }, clients, scenarios) {
  const names: string[] = [];
  const revoked = new Set<string>();
  const stopping = new AbortController();
  const loops = [];
  let unfinished = 0;
  const choices = seededRandom(seed, "agents");

  /** The host id of each agent that has been online and is not revoked, by its name. */
  const agents = () =>
    new Map(
      history
        .filter(({ op, name }) => op === "online" && name.startsWith("host-") && !revoked.has(name))
        .map(({ name, who }) => [name, who]),
    );

  async function addAgents(count: number, among = groups) {
    for (const { join } of await clients.newTokens(count)) {
      names.push(`host-${names.length}`);
      among[names.length % among.length].add(names.at(-1), join);
    }
  }

  async function revokeAgent() {
    const [name, host_id] = choices.pick([...agents()]);
    revoked.add(name);
    await clients.ask("hosts/revoke", { host_id });
  }

  async function repeat(pauseMs: number, step) {
    while (!stopping.signal.aborted) await Promise.all([step(), sleep(pauseMs)]);
  }

  async function countUnfinished() {
    unfinished = await db
      .collection("tasks")
      .countDocuments({ ...UNFINISHED, action: { $ne: "hold" } })
      .catch(() => unfinished);
  }

  async function submitThrough(node) {
    const rng = seededRandom(seed, `tasks at ${node.name}`);
    const urls = [...new Set([node, ...nodes].map(({ frontUrl }) => frontUrl))];
    const controller = await eventually("a controller connects", () => connect({ ...profile, urls }));
    const ask = (operation, fields) => controller.request(operation, fields, { retryMs: 300_000 });
    const unanswered = new Set();
    let count = 0;
    async function submit() {
      const cancelled = rng.below(30) === 0;
      const { task_id } = await ask("tasks/submit", {
        action: rng.below(4) === 0 ? rng.pick(["pipeline", ...LINGERING]) : "plain",
        selector: rng.pick(["", "kind=k0", "kind=k1"]),
        params: {
          seconds: rng.below(4) === 0 ? 1 + rng.below(5) : 0,
          code: rng.below(10) === 0 ? rng.pick(EXIT_CODES) : 0,
        },
        timeout_ms: rng.below(10) === 0 ? 4000 : undefined,
        max_attempts: rng.pick([1, 3]),
        lease_ms: LEASE_MS,
        idempotency_key: `${node.name} ${count++}`,
      });
      if (cancelled) await ask("tasks/cancel", { task_id });
    }
    await repeat(PACE_MS, () => {
      if (unanswered.size >= MOST_UNANSWERED || unfinished >= MOST_UNFINISHED) return;
      const submission = submit().then(() => unanswered.delete(submission));
      unanswered.add(submission);
    });
    await Promise.all(unanswered);
    await controller.close();
  }

  return {
    names,
    revoked,
    agents,
    addAgents,
    revokeAgent,
    async start() {
      const visit = await clients.greedyHost();
      loops.push(
        ...nodes.map(submitThrough),
        ...scenarios.repeatable.map((runScenario) =>
          repeat(5000, runScenario).catch((error) => note({ op: "stuck", message: error.stack })),
        ),
        repeat(500, countUnfinished),
        repeat(2000, clients.race),
        repeat(1000, () => visit().catch(() => {})),
      );
    },
    /** Resolves once every submission has been answered, and every scenario has ended. */
    async stop() {
      stopping.abort();
      await Promise.all(loops);
    },
  };
}
