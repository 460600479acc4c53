import type { HistoryEntry } from "../../schemas/entities/fleet.ts";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { HostEvent } from "../../schemas/operations/host.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import { type DeviceDescription, type DeviceRecord, type DeviceStore, deviceLabels } from "../model/device.ts";
import { type DeviceChange, DROPPED_IN_USE, loseHost, noteDrop } from "../model/device-changes.ts";
import { type DeviceEventType, deviceLifecycle } from "../model/device-machine.ts";
import type { HostRecord } from "../model/host.ts";
import { historyNote } from "../model/lifecycle.ts";
import { type Decide, withoutHistory } from "../storage/entity.ts";
import { newId } from "../storage/ids.ts";
import { type DeviceEnrollment, descriptionOf, sameDescription } from "./description.ts";
import { inherit } from "./label-inheritance.ts";
import { MoveChecks, type MoveContext } from "./move-checks.ts";
import { checkIfNew } from "./moves.ts";

type DeviceReport = ValidRequest<"host", "heartbeat">["devices"][number];

/** The connection that the devices are reached through. */
interface Owner {
  readonly host: HostRecord;
  readonly connectionNumber: number;
  send(event: HostEvent): void;
}

interface Slot {
  device: DeviceRecord;
  /** The entry in the heartbeat that is being read. */
  report: DeviceReport | undefined;
}

function forMemory(device: DeviceRecord): DeviceRecord {
  const { signatures } = device;
  return withoutHistory(signatures?.json ? { ...device, signatures: { digest: signatures.digest } } : device);
}

function faultOf(report: DeviceReport | undefined): string | undefined {
  return report?.status === "fault" ? (report.fault ?? "The host reports a fault.") : undefined;
}

function isPresent(report: DeviceReport | undefined): boolean {
  return report !== undefined && report.status !== "absent" && report.status !== "removed";
}

/** A heartbeat that leaves a device out says nothing about this. */
function isRemoved(device: DeviceRecord, report: DeviceReport | undefined): true | undefined {
  return report ? report.status === "removed" || undefined : device.removed;
}

/** A connected host's devices, cached without history, so that an unchanged heartbeat needs no database. */
export class HostDevices {
  readonly #store: DeviceStore;
  readonly #owner: Owner;
  readonly #serverId: string;
  readonly #slots = new Map<string, Slot>();
  /** Every reference that counts against the host's cap, with its id once it has one. */
  readonly #idsByRef = new Map<string, string | undefined>();
  readonly #moves: MoveChecks;
  /** How often the host has gone offline. */
  #losses = 0;
  #heartbeatRequested = false;

  constructor(context: MoveContext & { serverId: string }, owner: Owner) {
    this.#store = context.devices;
    this.#owner = owner;
    this.#serverId = context.serverId;
    this.#moves = new MoveChecks(context);
  }

  /** To a host, another host's device looks exactly like one that does not exist. */
  get(id: string): DeviceRecord {
    return this.#slot(id).device;
  }

  /** Takes a stored version of one of this host's devices, unless a newer one is already here. */
  observe(device: DeviceRecord): void {
    const slot = this.#slots.get(device._id);
    if (!slot) {
      this.#slots.set(device._id, { device: forMemory(device), report: undefined });
      this.#idsByRef.set(device.local_ref, device._id);
    } else if (device.revision > slot.device.revision) {
      // A new pool holds its work back until a heartbeat has it checked for a move.
      if (device.move_hold && device.labels.pool !== slot.device.labels.pool) this.#requestHeartbeat();
      slot.device = forMemory(device);
    }
  }

  async enroll(enrollment: DeviceEnrollment): Promise<DeviceRecord> {
    const description = descriptionOf(enrollment);
    const knownId = this.#idsByRef.get(enrollment.local_ref);
    const created = knownId ? undefined : await this.#create(enrollment.local_ref, description);
    // The host's labels may change while a write is in flight.
    if (created && !inherit(this.#owner.host, created)) return created;
    const id = this.#idsByRef.get(enrollment.local_ref) as string;
    const redescribe = (stored: DeviceRecord): DeviceChange =>
      sameDescription(stored, description)
        ? inherit(this.#owner.host, stored)
        : {
            ...description,
            ...deviceLabels(this.#owner.host, { ...stored, ...description }),
            ...checkIfNew(description, stored),
          };
    let device: DeviceRecord;
    do device = await this.#store.update(id, redescribe, this.get(id));
    while (inherit(this.#owner.host, device));
    return device;
  }

  /**
   * Applies a heartbeat's full list. Returns nothing to wait for unless something has to be stored. `recheck` is for
   * when writes may be in flight that memory does not show yet.
   */
  report(reports: DeviceReport[], recheck: boolean): Promise<unknown> | undefined {
    this.#heartbeatRequested = false;
    try {
      for (const report of reports) this.#slot(report.device_id).report = report;
      let writes: Promise<unknown>[] | undefined;
      for (const { device, report } of this.#slots.values()) {
        if (device.move_check && isPresent(report)) {
          writes ??= [];
          writes.push(this.#reportAfterMoveCheck(device, report));
          continue;
        }
        if (!recheck && this.#agrees(device, report)) continue;
        writes ??= [];
        // A device that drops off is read, since its history says whether it is flapping.
        const known = isPresent(report) ? device : undefined;
        writes.push(this.#updateOwn(device._id, (stored) => this.#reported(stored, report), known));
      }
      return writes && Promise.all(writes);
    } finally {
      for (const slot of this.#slots.values()) slot.report = undefined;
    }
  }

  /** For when another server has changed the host's labels, and may not have seen a device that was just enrolled. */
  inheritAgain(): Promise<unknown> {
    const behind = [...this.#slots.values()].filter(({ device }) => inherit(this.#owner.host, device));
    return Promise.all(
      behind.map(({ device }) => this.#store.update(device._id, (stored) => inherit(this.#owner.host, stored), device)),
    );
  }

  loseAll(cause: string): Promise<unknown> {
    this.#losses++;
    const lose = (device: DeviceRecord): DeviceChange => loseHost(device, { cause, by: "server" });
    return Promise.all(Array.from(this.#slots.values(), ({ device }) => this.#updateOwn(device._id, lose, device)));
  }

  #requestHeartbeat(): void {
    if (!this.#heartbeatRequested) this.#owner.send({ type: "probe" });
    this.#heartbeatRequested = true;
  }

  #slot(id: string): Slot {
    const slot = this.#slots.get(id);
    if (!slot) throw new MusterError("not_found", `This host has no device ${id}. Enroll it first.`);
    return slot;
  }

  #agrees(device: DeviceRecord, report: DeviceReport | undefined): boolean {
    if (device.removed !== isRemoved(device, report)) return false;
    if (device.move_hold && report && !isPresent(report)) return false;
    if (device.state.presence === "offline") return !isPresent(report);
    if (device.connection !== this.#owner.connectionNumber) return false;
    return isPresent(report) && device.fault === faultOf(report) && device.delay === report?.delay;
  }

  #reported(device: DeviceRecord, report: DeviceReport | undefined): DeviceChange {
    if (this.#agrees(device, report)) return undefined;
    const by = device.host_id;
    const present = isPresent(report);
    const fault = faultOf(report);
    const removed = isRemoved(device, report);
    const gone = removed
      ? "it was removed from its host's config"
      : report?.in_use
        ? DROPPED_IN_USE
        : "its host reports it absent";
    const events: [DeviceEventType, string][] = present
      ? [["attach", "its host reports it present"], fault ? ["fault", fault] : ["clear_fault", "cleared"]]
      : [["detach", gone]];
    let { state } = device;
    const history: HistoryEntry[] = [];
    for (const [type, cause] of events) {
      const step = deviceLifecycle.step(state, { type }, { cause, by });
      state = step?.state ?? state;
      history.push(...(step?.history ?? []));
    }
    if (fault && device.fault && fault !== device.fault)
      history.push(historyNote("faulty", "fault", { cause: fault, by }));
    return {
      fault,
      delay: present ? report?.delay : undefined,
      removed,
      ...(report && !present && { move_hold: undefined }),
      // A device that was never attached keeps the number 0, by which moves.ts knows it.
      ...((present || device.connection > 0 || removed !== device.removed) && {
        connection: this.#owner.connectionNumber,
        server_id: this.#serverId,
      }),
      state,
      history,
      ...(history.length > 0 && !present && !removed && !report?.in_use && noteDrop(device)),
    };
  }

  /** One write attaches the device and carries a quarantine to it, so that no task can start in between. */
  async #reportAfterMoveCheck(device: DeviceRecord, report: DeviceReport | undefined): Promise<void> {
    const losses = this.#losses;
    const { conclude, holdBack } = await this.#moves.check(device);
    // The report is out of date if the host went offline during the search.
    if (losses !== this.#losses) return;
    await this.#updateOwn(
      device._id,
      (stored) => {
        // A pool that was set during the search needs a search of its own.
        if (stored.labels.pool !== device.labels.pool) return undefined;
        const move_hold = holdBack || undefined;
        const moved: DeviceChange = conclude?.(stored) ?? (stored.move_hold === move_hold ? undefined : { move_hold });
        if (holdBack && stored.state.presence === "offline") return moved;
        const attached = this.#reported({ ...stored, ...moved }, report);
        const history = [...(moved?.history ?? []), ...(attached?.history ?? [])];
        return (moved || attached) && { ...moved, ...attached, history };
      },
      device,
    );
  }

  /** Changes a device only if no newer connection of its host has reported on it. */
  async #updateOwn(id: string, decide: Decide<DeviceRecord>, known?: DeviceRecord): Promise<void> {
    const decideIfCurrent = (device: DeviceRecord): DeviceChange =>
      device.connection <= this.#owner.connectionNumber ? decide(device) : undefined;
    // If there was nothing to change, what was read may still be news: see `deviceAudience`.
    this.observe(await this.#store.update(id, decideIfCurrent, known));
  }

  /** Undefined if the device turns out to exist, in which case it is now known. */
  async #create(localRef: string, description: DeviceDescription): Promise<DeviceRecord | undefined> {
    const { host } = this.#owner;
    this.#reserve(localRef);
    const operator_labels = {};
    const created: DeviceRecord = {
      _id: newId("d"),
      host_id: host._id,
      local_ref: localRef,
      operator_labels,
      ...description,
      ...deviceLabels(host, { own_labels: description.own_labels, operator_labels }),
      ...deviceLifecycle.begin("enroll", { cause: "its host enrolled it", by: host._id }),
      ...checkIfNew(description),
      connection: 0,
      created_at: new Date(),
      revision: 1,
    };
    const inserted = await this.#store.insert(created);
    const filter = { host_id: host._id, local_ref: localRef };
    this.observe(inserted ? created : ((await this.#store.collection.findOne(filter)) as DeviceRecord));
    return inserted ? created : undefined;
  }

  #reserve(localRef: string): void {
    if (this.#idsByRef.has(localRef)) return;
    if (this.#owner.host.state.admission === "pending" && this.#idsByRef.size >= limits.devicesPerPendingHost) {
      const message = `A pending host can have ${limits.devicesPerPendingHost} devices. Ask an operator to approve it.`;
      throw new MusterError("rate_limited", message, 30_000);
    }
    if (this.#idsByRef.size >= limits.devicesPerHost) {
      throw new MusterError("conflict", `A host can have ${limits.devicesPerHost} devices. Use another host.`);
    }
    this.#idsByRef.set(localRef, undefined);
  }
}
