import { setImmediate as nextTurn } from "node:timers/promises";
import type { Concern } from "../../schemas/entities/monitoring.ts";
import { selectorMatches } from "../../schemas/selector.ts";
import type { DeviceRecord } from "../model/device.ts";
import type { HostRecord } from "../model/host.ts";
import { canSee, type Viewer } from "../model/operator.ts";
import type { WorkRecord } from "../model/work.ts";
import { type Demand, demandOf } from "../scheduling/queue.ts";
import { explainWaiting, reasonFor } from "../scheduling/waiting-reasons.ts";
import type { TaskServices } from "../tasks/index.ts";
import { concernOf, EXAMPLES } from "./concerns.ts";

/** Up to this many groups of tasks are asked about one by one, by index. For more, reading the whole fleet is quicker. */
const MOST_QUERIED = 50;
/** The longest that a count keeps other requests waiting. */
const TURN_MS = 10;

/** Queued tasks with one demand, and the first of them. */
interface Group {
  task: WorkRecord;
  size: number;
}

/** The devices in service, indexed so that a demand is compared with few of them. */
class FleetIndex {
  readonly #hosts = new Map<string, HostRecord>();
  /** By id, by `key=value` tag, by `label KEY` for any value, and by `action NAME`. */
  readonly #devices = new Map<string, DeviceRecord[]>();
  readonly #answers = new Map<string, boolean>();

  static async read({ hosts, devices }: TaskServices): Promise<FleetIndex> {
    const index = new FleetIndex();
    const inService = {
      "state.admission": { $ne: "retired" },
      removed: { $exists: false },
      "actions.0": { $exists: true },
    };
    const projection = { host_id: 1, state: 1, labels: 1, tags: 1, actions: 1, recovery_actions: 1, move_hold: 1 };
    for await (const device of devices.collection.find(inService, { projection })) index.#add(device);
    for await (const host of hosts.collection.find({}, { projection: { state: 1, problems: 1 } })) {
      index.#hosts.set(host._id, host);
    }
    return index;
  }

  /** Agrees with `explainWaiting` on whether the reason is `busy`. */
  canServe(demand: Demand): boolean {
    // Values that no device has make no difference, so selectors that differ only in those share an answer.
    const terms = demand.requirements
      .map(({ key, negated, values }) => {
        const tags = values?.map((value) => `${key}=${value}`) ?? [`label ${key}`];
        return { negated, tags: tags.filter((tag) => this.#devices.has(tag)) };
      })
      .filter(({ negated, tags }) => !negated || tags.length > 0);
    const choices = terms.filter(({ negated }) => !negated).map(({ tags }) => tags);
    choices.push([demand.deviceId ?? `action ${demand.action}`]);
    const count = (keys: string[]): number => keys.reduce((sum, key) => sum + this.#under(key).length, 0);
    const narrowest = choices.reduce((one, other) => (count(other) < count(one) ? other : one));
    if (count(narrowest) === 0) return false;
    const question = JSON.stringify([demand.action, demand.deviceId, terms]);
    const answer = this.#answers.get(question) ?? this.#anyServes(demand, narrowest);
    this.#answers.set(question, answer);
    return answer;
  }

  #anyServes(demand: Demand, keys: string[]): boolean {
    const { action, deviceId, requirements } = demand;
    let [healthyMatch, absentFit] = [false, false];
    for (const key of keys) {
      for (const device of this.#under(key)) {
        if (deviceId && device._id !== deviceId) continue;
        if (!device.actions.includes(action) || !selectorMatches(requirements, device.labels)) continue;
        const { admission, presence } = device.state;
        const host = this.#hosts.get(device.host_id);
        const fit = host !== undefined && reasonFor(demand, host, device) === "busy";
        if (fit && presence !== "offline") return true;
        absentFit ||= fit;
        healthyMatch ||= admission === "enrolled" && presence === "online";
      }
    }
    return absentFit && !healthyMatch;
  }

  #add(device: DeviceRecord): void {
    const labelKeys = device.tags.map((tag) => `label ${tag.slice(0, tag.indexOf("="))}`);
    for (const key of [device._id, ...device.tags, ...labelKeys, ...device.actions.map((name) => `action ${name}`)]) {
      const list = this.#devices.get(key);
      if (list) list.push(device);
      else this.#devices.set(key, [device]);
    }
  }

  #under(key: string): DeviceRecord[] {
    return this.#devices.get(key) ?? [];
  }
}

async function stuckAmong(services: TaskServices, groups: Group[]): Promise<Group[]> {
  if (groups.length <= MOST_QUERIED) {
    const reasons = await Promise.all(groups.map(({ task }) => explainWaiting(services.hosts, services.devices, task)));
    return groups.filter((_, index) => reasons[index]?.reason !== "busy");
  }
  const fleet = await FleetIndex.read(services);
  const stuck: Group[] = [];
  let turnEnds = performance.now() + TURN_MS;
  for (const group of groups) {
    if (!fleet.canServe(demandOf(group.task))) stuck.push(group);
    if (performance.now() < turnEnds) continue;
    await nextTurn();
    turnEnds = performance.now() + TURN_MS;
  }
  return stuck;
}

/** Counts every queued task that no device could take now, and explains the largest groups of them. */
export async function unservable(services: TaskServices, viewer: Viewer): Promise<Concern> {
  const { scheduler, tasks, hosts, devices } = services;
  const groups = [...scheduler.queue.heads()]
    .map(({ id, size }) => ({ task: tasks.cached(id) as WorkRecord, size }))
    .filter(({ task }) => canSee(viewer, task));
  const stuck = (await stuckAmong(services, groups)).sort((one, other) => other.size - one.size);
  const examples = stuck.slice(0, EXAMPLES).map(async ({ task }) => ({
    id: task._id,
    name: `${task.action} on ${task.device_id ?? task.selector}`,
    detail: (await explainWaiting(hosts, devices, task)).message,
  }));
  const count = stuck.reduce((sum, { size }) => sum + size, 0);
  const stuckGroups = [...scheduler.planner.unservable()].filter((group) => canSee(viewer, group));
  const groupExamples = stuckGroups.slice(0, EXAMPLES - examples.length).map(async (group) => ({
    id: group._id,
    name: `${group.action} as ${group.roles.map(({ name }) => name).join(", ")}`,
    detail: (await scheduler.planner.explain(group)).message,
  }));
  const all = await Promise.all([...examples, ...groupExamples]);
  return concernOf(
    {
      concern: "unservable",
      kind: "task",
      severity: "warning",
      text: "that nothing can serve",
      filter: { state: "queued" },
    },
    all,
    count + stuckGroups.length,
  );
}
