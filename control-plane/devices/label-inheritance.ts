import { type DeviceRecord, type DeviceStore, deviceLabels } from "../model/device.ts";
import type { HostLabelLayers, HostRecord, HostStore } from "../model/host.ts";
import { sameLabels } from "../model/labels.ts";
import type { Change } from "../storage/entity.ts";
import { KeyedQueue } from "../storage/keyed-queue.ts";
import { checkIfPoolChanged } from "./moves.ts";

/** The change that brings a device's labels in line with its host's, if they differ. */
export function inherit(host: HostLabelLayers, device: DeviceRecord): Change<DeviceRecord> | undefined {
  const labelled = deviceLabels(host, device);
  return sameLabels(labelled.labels, device.labels)
    ? undefined
    : { ...labelled, ...checkIfPoolChanged(device, labelled) };
}

export function sameLayers(one: HostLabelLayers, other: HostLabelLayers): boolean {
  return sameLabels(one.token_labels, other.token_labels) && sameLabels(one.operator_labels, other.operator_labels);
}

/**
 * Devices store their host's labels beside their own, so that one index answers any selector. A host whose labels
 * change keeps `relabelling` until its devices are updated, so the next start finishes the job after a crash.
 */
export class LabelInheritance {
  readonly #hosts: HostStore;
  readonly #devices: DeviceStore;
  readonly #findDevices: (hostId: string) => Promise<DeviceRecord[]>;
  readonly #queue = new KeyedQueue();

  constructor(hosts: HostStore, devices: DeviceStore) {
    this.#hosts = hosts;
    this.#devices = devices;
    this.#findDevices = devices.lookupWithoutHistory("host_id");
  }

  /** Runs work that reads the host's labels and writes a device's, serialized with changes to the host's labels. */
  withHost<Result>(hostId: string, work: (host: HostRecord) => Promise<Result>): Promise<Result> {
    return this.#queue.run(hostId, async () => work(await this.#hosts.get(hostId)));
  }

  /** Updates the devices of a marked host, and returns the host as it then is. */
  async propagate(changed: HostRecord): Promise<HostRecord> {
    if (changed.relabelling === undefined) return changed;
    return this.withHost(changed._id, async (first) => {
      for (let host = first; ; ) {
        const used = host;
        const devices = await this.#findDevices(host._id);
        const relabel = (device: DeviceRecord): Change<DeviceRecord> | undefined => inherit(used, device);
        const unmark = (now: HostRecord): Change<HostRecord> | undefined =>
          now.relabelling !== undefined && sameLayers(now, used) ? { relabelling: undefined } : undefined;
        // A copy that calls for a write may be stale, since the write checks its revision.
        await Promise.all(
          devices.map((device) => this.#devices.update(device._id, relabel, relabel(device) && device)),
        );
        host = await this.#hosts.update(host._id, unmark, unmark(host) && host);
        // If another server has changed the labels meanwhile, this pass may have overwritten its own.
        if (sameLayers(host, used)) return host;
      }
    });
  }

  async finishInterrupted(): Promise<void> {
    const marked = await this.#hosts.collection.find({ relabelling: { $exists: true } }).toArray();
    await Promise.all(marked.map((host) => this.propagate(host)));
  }
}
