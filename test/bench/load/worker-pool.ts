import assert from "node:assert/strict";
import { limits } from "../../../schemas/limits.ts";
import type { Bench } from "../harness/bench.ts";
import { type Muster, startMuster } from "../harness/muster.ts";
import type { Scope } from "../harness/scope.ts";
import { times } from "../harness/times.js";
import { Caller } from "./caller.ts";
import { newFleet } from "./fleet.ts";
import { ACTION, BOARDS } from "./host.ts";

export interface Lease {
  task_id: string;
  lease_id: string;
}

/** What a device does between its first renewal and its result. `index` counts the tasks of one `run`. */
export type Action = (caller: Caller, lease: Lease, index: number) => unknown;

export function openController({ admin, port }: Muster): Promise<Caller> {
  const { key_id, secret } = admin.profile;
  return Caller.open(port, "controller", { clientId: `${key_id}-bench`, username: key_id, password: secret });
}

/** Servers whose devices all wait for tasks, and a controller on each that submits them. By default it starts one. */
export async function startWorkerPool(bench: Bench, scope: Scope, given?: Muster[]) {
  const { sizes } = bench;
  const servers = given ?? [await startMuster(bench, scope)];
  const [muster] = servers;
  const fleet = newFleet(muster, sizes, sizes.workingHosts, [], servers);
  await fleet.attach();
  const controllers = await Promise.all(servers.map(openController));
  const submitted: string[] = [];
  let current: { action: Action | undefined; left: number; finish(): void };

  async function work(caller: Caller, device_id: string): Promise<void> {
    for (;;) {
      const { assignment } = await caller.request("claim", { device_id, wait_ms: limits.longestWaitMs });
      if (!assignment) continue;
      const lease = { task_id: assignment.task_id, lease_id: assignment.lease_id };
      try {
        await caller.request("renew", lease);
      } catch (error) {
        // An offer that lapses under load goes back to the queue.
        if (error.code === "lease_lost") continue;
        throw error;
      }
      await current.action?.(caller, lease, assignment.params.index);
      await caller.request("result", { ...lease, outcome: "succeeded", exit_code: 0, output: assignment.params });
      if (--current.left === 0) current.finish();
    }
  }

  /** Rejects at the first fault, and at the latest when the server ends. */
  const working = Promise.all(fleet.hosts.flatMap(({ caller, deviceIds }) => deviceIds.map((id) => work(caller, id))));
  working.catch(() => {});

  async function submit(board: number, index: number): Promise<string> {
    const task = { action: ACTION, selector: `board=b${board}`, params: { index } };
    return (await controllers[Math.floor(index / BOARDS) % controllers.length].request("tasks/submit", task)).task_id;
  }

  return {
    muster,
    submit,
    /** Submits tasks, and resolves once the server has acknowledged the result of each. */
    async run(count: number, action?: Action): Promise<void> {
      const finished = new Promise<void>((finish) => {
        current = { action, left: count, finish };
      });
      const submitting = times(count, sizes.requestsAtOnce, async (index) => {
        submitted.push(await submit(index % BOARDS, index));
      });
      await Promise.race([Promise.all([submitting, finished]), working]);
    },
    /** Every task of every run so far ran once, and is stored with the result that its host gave. */
    async checkResults(): Promise<void> {
      const stored = await muster.db.collection<{ _id: string }>("tasks").countDocuments({
        _id: { $in: submitted },
        state: "succeeded",
        attempts: { $size: 1 },
        $expr: { $eq: ["$params", { $first: "$attempts.output" }] },
      });
      assert.equal(stored, submitted.length, "some tasks are not stored with their result");
    },
  };
}
