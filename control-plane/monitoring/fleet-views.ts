import { type Device, type DeviceHolder, type Host, hostState } from "../../schemas/entities/fleet.ts";
import type { Keys } from "../access/keys.ts";
import type { LastHeard } from "../hosts/last-heard.ts";
import { blockersOf } from "../model/blockers.ts";
import { type DeviceRecord, deviceView } from "../model/device.ts";
import { type HostRecord, hostView } from "../model/host.ts";
import { canSee, type Viewer } from "../model/operator.ts";
import { isGroup, isReservation, membershipOf, type ReservationRecord } from "../model/work.ts";
import type { TaskServices } from "../tasks/index.ts";

/** Each way has an index, so where few hosts are like this, the others are not read. */
const GIVES_NO_WORK = {
  $or: [
    { "state.admission": { $in: hostState.options.filter((state) => state !== "active") } },
    { "problems.kind": { $exists: true }, "problems.blocks_work": true },
  ],
};

/** Hosts and devices as operators read them: the record, and what is known only in memory or from other records. */
export class FleetViews {
  readonly #work: TaskServices;
  readonly #keys: Keys;
  readonly #lastHeard: LastHeard;

  constructor(work: TaskServices, keys: Keys, lastHeard: LastHeard) {
    this.#work = work;
    this.#keys = keys;
    this.#lastHeard = lastHeard;
  }

  async hosts(records: HostRecord[]): Promise<Host[]> {
    return (await this.#lastHeard.update(records)).map(hostView);
  }

  async host(record: HostRecord): Promise<Host> {
    return (await this.hosts([record]))[0] as Host;
  }

  async devices(records: DeviceRecord[], viewer: Viewer): Promise<Device[]> {
    const ids = [...new Set(records.map(({ host_id }) => host_id))];
    const held = records.filter(({ _id }) => this.#work.tasks.holderOf(_id));
    const [blocking, holdings] = await Promise.all([
      this.#work.hosts.collection
        .find({ _id: { $in: ids }, ...GIVES_NO_WORK }, { projection: { state: 1, problems: 1 } })
        .toArray(),
      Promise.all(held.map(async ({ _id }) => [_id, await this.#holderOf(_id, viewer)] as const)),
    ]);
    const hosts = new Map(blocking.map((host) => [host._id, host]));
    const holders = new Map(holdings);
    return records.map((record) => {
      const view = deviceView(record);
      view.holder = holders.get(record._id);
      view.blocked = blockersOf(record, hosts.get(record.host_id))[0];
      return view;
    });
  }

  async device(record: DeviceRecord, viewer: Viewer): Promise<Device> {
    return (await this.devices([record], viewer))[0] as Device;
  }

  async #holderOf(deviceId: string, viewer: Viewer): Promise<DeviceHolder | undefined> {
    const { tasks } = this.#work;
    const task = tasks.holderOf(deviceId);
    if (!task) return undefined;
    const reserved = isReservation(task);
    if (!canSee(viewer, task)) return { reserved };
    const member = membershipOf(task);
    const { hold_until, latest_end } = ((member && tasks.cached(member.group)) ?? task) as ReservationRecord;
    return {
      reserved,
      task_id: task._id,
      action: task.action,
      key_id: task.submitter,
      name: (await this.#keys.find(task.submitter))?.name ?? task.submitter,
      until: task.state === "held" ? (hold_until ?? latest_end)?.toISOString() : undefined,
      role: (isGroup(task) ? task.members?.find(({ device_id }) => device_id === deviceId) : member)?.role,
    };
  }
}
