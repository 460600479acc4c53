import { createContext, Script } from "node:vm";
import { LRUCache } from "lru-cache";
import type { Document } from "mongodb";
import type { ActionVariant, Signature, Signatures } from "../../schemas/entities/signature.ts";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { type InputFault, type Inputs, readInputs } from "../../schemas/inputs.ts";
import { tryIgnoringCodes } from "../../system/try.ts";
import { ATTACHED, type DeviceStore } from "../model/device.ts";
import type { HostStore } from "../model/host.ts";
import { requirementConditions } from "../model/labels.ts";
import { requirementsOf } from "../model/work.ts";
import type { TaskTarget } from "../scheduling/queue.ts";

/** With more different configs than this among a task's devices, only its host checks it. */
const MOST_GROUPS = 64;
const CACHE = { max: 1000, maxSize: 2 * 1024 * 1024, ttl: 10_000 };
/** An entry that expired less long ago serves while it is read again, so a stream of tasks never waits for that. */
const STALE_MS = 20_000;
/** A host's pattern may backtrack for ever. */
const CHECK_MS = 50;

type Target = Partial<Pick<TaskTarget, "action" | "device_id" | "selector">>;

/** A task's inputs, with its parameters as JSON text, which takes less memory while the database is asked. */
type StoredInputs = Omit<Inputs, "params"> & { params: string };

export interface InputVerdict {
  /** Why every device that matches would refuse the task. */
  refusal?: string | undefined;
  /** If only some would: the digests of their signatures, so that the scheduler can pass them over. */
  refusedBy?: string[];
}

/** The matching devices that publish the same signatures, or that publish none. */
interface Group {
  digest: string | undefined;
  signatures: Signatures;
  actions: string[];
  devices: number;
  attached: boolean;
}

/** One action of a group. */
type Variant = Pick<Group, "digest" | "attached"> & { signature: Signature | undefined };

function signatureIn({ signatures }: Group, action: string): Signature | undefined {
  return Object.hasOwn(signatures, action) ? signatures[action] : undefined;
}

const callWork = new Script("work()");
const sandbox = createContext();

/** The faults that each variant finds, or undefined if none can say in time. */
function faultsOf(variants: Variant[], stored: StoredInputs): (InputFault[] | undefined)[] | undefined {
  if (!variants.some(({ signature }) => signature)) return undefined;
  const inputs = { ...stored, params: JSON.parse(stored.params) };
  const work = () => variants.map(({ signature }) => signature && readInputs(inputs, signature).faults);
  const specs = variants.flatMap(({ signature }) => Object.values(signature?.params ?? {}));
  if (!specs.some(({ pattern }) => pattern)) return work();
  sandbox.work = work;
  // The timeout is by the clock, which also runs while a busy machine gives this process no CPU.
  for (const before = process.cpuUsage(); process.cpuUsage(before).user < (CHECK_MS / 2) * 1000; ) {
    const faults = tryIgnoringCodes(["ERR_SCRIPT_EXECUTION_TIMEOUT"], () =>
      callWork.runInContext(sandbox, { timeout: CHECK_MS }),
    );
    if (faults) return faults;
  }
  return undefined;
}

/** What hosts have published about their actions, and the check of a task against it. */
export class PublishedSignatures {
  readonly #hosts: HostStore;
  readonly #devices: DeviceStore;
  /** By action and selector. A stale entry can let a task through to its host, but never refuses one. */
  readonly #recent = new LRUCache<string, Variant[], Target & Pick<Inputs, "action">>({
    ...CACHE,
    sizeCalculation: (variants, key) => key.length + JSON.stringify(variants).length,
    // A read must outlive its entry, since submissions wait for it.
    ignoreFetchAbort: true,
    fetchMethod: (_key, _stale, { context }) => this.#variants(context),
  });

  constructor(hosts: HostStore, devices: DeviceStore) {
    this.#hosts = hosts;
    this.#devices = devices;
  }

  /** The actions of the devices that match, by name, and then with the most common form first. */
  async list(target: Target): Promise<ActionVariant[]> {
    const variants = new Map<string, ActionVariant>();
    for (const group of await this.#groups(target)) {
      for (const action of group.actions.filter((name) => name !== RESERVE)) {
        const signature = signatureIn(group, action) ?? null;
        const key = JSON.stringify([action, signature]);
        variants.set(key, { action, signature, devices: group.devices + (variants.get(key)?.devices ?? 0) });
      }
    }
    return [...variants.values()].sort(
      (one, other) => one.action.localeCompare(other.action) || other.devices - one.devices,
    );
  }

  async check(target: Target, inputs: StoredInputs, reread = false): Promise<InputVerdict> {
    const context = { device_id: target.device_id, selector: target.selector, action: inputs.action };
    const key = `${inputs.action} ${target.selector}`;
    const remainingMs = this.#recent.getRemainingTTL(key);
    const fresh = reread || target.device_id !== undefined || remainingMs === 0 || remainingMs < -STALE_MS;
    const variants = target.device_id
      ? await this.#variants(context)
      : ((await this.#recent.fetch(key, { context, forceRefresh: fresh, allowStale: !fresh })) ?? []);
    const faults = variants.length > MOST_GROUPS ? undefined : faultsOf(variants, inputs);
    const refusing = variants.filter((_, index) => faults?.[index]?.length);
    if (!faults || refusing.length === 0) return {};
    // An absent device that publishes nothing is no reason to let a mistake wait for ever.
    if (variants.some(({ attached }, index) => (faults[index] ? faults[index].length === 0 : attached)))
      return { refusedBy: [...new Set(refusing.map(({ digest }) => digest as string))].sort() };
    if (!fresh) return this.check(target, inputs, true);
    const [closest] = faults.flatMap((each) => (each ? [each] : [])).sort((one, other) => one.length - other.length);
    return { refusal: closest?.[0]?.message };
  }

  async #variants(target: Target & Pick<Inputs, "action">): Promise<Variant[]> {
    return (await this.#groups(target))
      .filter(({ actions }) => actions.includes(target.action))
      .map((group) => ({
        digest: group.digest,
        attached: group.attached,
        signature: signatureIn(group, target.action),
      }));
  }

  async #groups({ device_id, selector, action }: Target): Promise<Group[]> {
    const found = device_id ? await this.#named(device_id) : await this.#matching(selector, action);
    return found.map(({ published, actions, devices, attached }) => ({
      digest: published?.digest,
      signatures: JSON.parse(published?.json ?? "{}"),
      actions,
      devices,
      attached,
    }));
  }

  async #named(id: string): Promise<Document[]> {
    const device: Document | undefined = await this.#devices.find(id);
    if (!device || device.removed) return [];
    return [{ published: device.signatures, actions: device.actions, devices: 1, attached: true }];
  }

  /** What a pending or revoked host says counts for nothing. */
  async #matching(selector = "", action?: string): Promise<Document[]> {
    const unadmitted = await this.#hosts.collection.distinct("_id", {
      "state.admission": { $in: ["pending", "revoked"] },
    });
    const inService = {
      host_id: { $nin: unadmitted },
      "state.admission": { $ne: "retired" },
      removed: { $exists: false },
    };
    const $and = [
      ...requirementConditions(requirementsOf({ selector })),
      { ...inService, ...(action && { actions: action }) },
    ];
    const $group = {
      _id: { digest: "$signatures.digest", actions: action ? [action] : "$actions" },
      published: { $first: "$signatures" },
      devices: { $sum: 1 },
      attached: { $max: { $in: ["$state.presence", ATTACHED["state.presence"].$in] } },
    };
    const commonest = [{ $sort: { devices: -1, _id: 1 } }, { $limit: MOST_GROUPS + 1 }];
    const pipeline = [{ $match: { $and } }, { $group }, ...commonest, { $set: { actions: "$_id.actions" } }];
    return this.#devices.collection.aggregate(pipeline).toArray();
  }
}
