import { randomBytes } from "node:crypto";
import { once, setMaxListeners } from "node:events";
import pLimit from "p-limit";
import type { Controller } from "../../client/index.ts";
import { Connection } from "../../client/transport/connection.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { SIMULATED_ACTION, SIMULATED_POOL } from "../../schemas/simulation.ts";
import { ignoring, isAbortOf, isProblem, reportUnless } from "../../system/bugs.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { chunks, withController } from "../remote/requests.ts";
import { stopSignal, withGrace } from "../stop-signal.ts";
import { print, printJson, printToStderr, waitingFor } from "../terminal.ts";
import { type PlannedHost, planHost } from "./fleet-plan.ts";
import { SimulatedHost, type Simulation } from "./host.ts";

interface SimulateFlags extends RemoteFlags {
  hosts: number;
  devices: number;
  keep?: boolean;
  remove?: boolean;
}

const HOSTS_PER_JOIN = 25;
const JOINS_AT_ONCE = 16;
const CONNECTS_AT_ONCE = 200;
const TOKEN_SECONDS = 600;
const PROGRESS_EVERY = 1000;
const LABELS = { pool: SIMULATED_POOL };

/** Resolves with the hosts' ids. Each is in the simulation's pool before it has a device. */
async function join(
  controller: Controller,
  simulation: Simulation,
  plans: PlannedHost[],
  allowPending: boolean,
): Promise<string[]> {
  const registers = ({ condition }: PlannedHost): boolean => allowPending && condition === "pending";
  const count = plans.filter((plan) => !registers(plan)).length;
  const terms = { count, labels: LABELS, ttl_seconds: TOKEN_SECONDS };
  const tokens = count > 0 ? (await controller.request("tokens/create-many", terms)).items : [];
  const joiner = await Connection.open({ url: simulation.url, ca: simulation.ca, scope: "join" });
  const admit = async (plan: PlannedHost): Promise<string> => {
    const { host_id } = await (registers(plan)
      ? joiner.request("register", plan.registration)
      : joiner.request("enroll", { ...plan.registration, token: tokens.pop()?.token as string }));
    if (registers(plan)) await controller.request("hosts/label", { host_id, set: LABELS });
    if (plan.condition === "draining") await controller.request("hosts/drain", { host_id });
    return host_id;
  };
  return Promise.all(plans.map(admit)).finally(() => joiner.close());
}

/** Adds each host to `started` as it comes. After a failure it starts no more, and waits for those in progress. */
async function startHosts(
  controller: Controller,
  simulation: Simulation,
  plans: PlannedHost[],
  started: SimulatedHost[],
): Promise<void> {
  const { registration } = await controller.request("server/info", {});
  const failures: unknown[] = [];
  const recordFailure = (error: unknown): void => {
    if (failures.push(error) > 1) reportUnless(error, isProblem, isAbortOf(simulation.signal));
  };
  await pLimit(JOINS_AT_ONCE).map(chunks(plans, HOSTS_PER_JOIN), async (batch) => {
    if (simulation.signal.aborted || failures.length > 0) return;
    const ids = (await join(controller, simulation, batch, registration === "approve").catch(recordFailure)) ?? [];
    const hosts = ids.map((id, index) => new SimulatedHost(simulation, batch[index] as PlannedHost, id));
    await Promise.all(hosts.map((host) => host.start().catch(recordFailure)));
    if (started.push(...hosts) % PROGRESS_EVERY === 0)
      printToStderr(`${started.length} of ${plans.length} hosts have joined.`);
  });
  if (failures.length === 0 || simulation.signal.aborted) return;
  if (!messageOf(failures[0]).includes("EMFILE")) throw failures[0];
  throw new Problem("Each host needs an open file, and this process may have no more. Raise `ulimit -n`.");
}

async function remove(controller: Controller, { json }: SimulateFlags, run?: string): Promise<void> {
  let removed = 0;
  for (let more = true; more; ) {
    const step = await controller.request("simulation/remove", { run });
    removed += step.removed;
    more = step.more;
  }
  if (json) printJson({ removed });
  else print(`Simulated hosts removed, with their devices: ${removed}.`);
}

function announce({ hosts, devices, keep, json }: SimulateFlags): void {
  if (json) printJson({ hosts, devices: hosts * devices, pool: SIMULATED_POOL });
  else print(`The simulation is ready: ${hosts} hosts and ${hosts * devices} devices, in the pool ${SIMULATED_POOL}.`);
  printToStderr(`Try: muster run ${SIMULATED_ACTION} --on pool=${SIMULATED_POOL}`);
  printToStderr(
    keep ? "After Ctrl-C they stay, offline, until `muster simulate --remove`." : "Ctrl-C removes them again.",
  );
}

export function simulate(flags: SimulateFlags): Promise<void> {
  return withController(flags, async (controller) => {
    if (flags.remove) return remove(controller, flags);
    const failed = new AbortController();
    const signal = AbortSignal.any([stopSignal(), failed.signal]);
    setMaxListeners(0, signal);
    const [url, { ca }] = [controller.url, controller.profile];
    const run = randomBytes(4).toString("hex");
    const plans = Array.from({ length: flags.hosts }, (_, index) => planHost(run, index, flags.devices));
    const started: SimulatedHost[] = [];
    // Through an outage there is no socket to keep the process alive.
    const alive = setInterval(() => {}, 60_000);
    const cleanUp = async (): Promise<void> => {
      clearInterval(alive);
      failed.abort();
      await Promise.all(started.map((host) => host.stop()));
      if (!flags.keep) await remove(controller, flags, run);
    };
    try {
      const starting = startHosts(
        controller,
        { url, ca, signal, connectLimit: pLimit(CONNECTS_AT_ONCE) },
        plans,
        started,
      );
      await waitingFor("the hosts to join", withGrace(starting, "Stopped while the hosts were joining."));
    } catch (error) {
      await cleanUp().catch(ignoring(isProblem));
      throw error;
    }
    if (!signal.aborted) {
      announce(flags);
      await once(signal, "abort");
    }
    await cleanUp().catch((error: unknown) => {
      printToStderr("muster: The simulated hosts are still there. Later, run `muster simulate --remove`.");
      throw error;
    });
  });
}
