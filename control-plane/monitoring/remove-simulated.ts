import { SIMULATED_POOL, simulatedInstancePrefix } from "../../schemas/simulation.ts";
import type { Tokens } from "../access/tokens.ts";
import { type HostRecord, stepHost } from "../model/host.ts";
import { askedBy } from "../model/lifecycle.ts";
import type { Operator } from "../model/operator.ts";
import { idPrefix } from "../storage/queries.ts";
import type { TaskServices } from "../tasks/index.ts";

const HOSTS_AT_ONCE = 1000;

/**
 * Deletes simulated hosts with their devices and tokens: the only hosts that are ever deleted. It takes both the pool,
 * which only an operator can set, and the simulator's kind of instance id, which no agent makes. Safe to repeat.
 */
export async function removeSimulated(
  { hosts, devices, tokens }: TaskServices & { tokens: Tokens },
  run: string | undefined,
  operator: Operator,
): Promise<{ removed: number; more: boolean }> {
  const simulated = { tags: `pool=${SIMULATED_POOL}`, instance_id: idPrefix(simulatedInstancePrefix(run))._id };
  const { items, cursor } = await hosts.page([simulated], { limit: HOSTS_AT_ONCE });
  // Revoking cuts their connections, and tells those who watch.
  const revoke = (host: HostRecord): ReturnType<typeof stepHost> =>
    stepHost(host, "revoke", askedBy(operator, "the simulation was removed"));
  await Promise.all(items.map(({ _id }) => hosts.update(_id, revoke)));
  const ids = items.map(({ _id }) => _id);
  // A host's record is what marks its token as spent, so the token goes first.
  await tokens.collection.deleteMany({ _id: { $in: items.flatMap((host) => host.tokens ?? []) } });
  await devices.remove(await devices.collection.distinct("_id", { host_id: { $in: ids } }));
  await hosts.remove(ids);
  return { removed: items.length, more: cursor !== null };
}
