import { isDeepStrictEqual } from "node:util";
import { type Actor, createActor } from "xstate";
import type { DeviceDelay } from "../../schemas/entities/fleet.ts";
import type { Downtime } from "../../schemas/entities/power.ts";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { Problem } from "../../schemas/errors.ts";
import { actionNames, type DeviceActions, deviceActionsOf } from "../config/device-actions.ts";
import type { AgentConfig } from "../config/schema.ts";
import { publishedSignatures } from "../config/signatures.ts";
import { isBootloader } from "../discovery/classify.ts";
import { type Description, describeDevice } from "../discovery/description.ts";
import type { ResolvedDevice } from "../discovery/resolve-devices.ts";
import { printableText } from "../discovery/usb-device.ts";
import { keyOf } from "../discovery/usb-identity.ts";
import { DeviceLock } from "./device-lock.ts";
import { type DeviceStatus, deviceMachine, statusOf } from "./machine.ts";
import type { RemotePorts } from "./remote-ports.ts";

const FAULT_LENGTH = 512;

export interface DeviceOwner {
  readonly config: AgentConfig;
  readonly devices: ReadonlyMap<string, Device>;
  readonly remotePorts: RemotePorts;
  /** Resolves once the device is as its hardware was at some time after the call. */
  refresh(device: Device): Promise<void>;
  /** A change that waited for its work to end can apply now. */
  deviceFreed(device: Device): void;
  deviceChanged(device: Device, what: "description" | "status"): void;
}

/** One fleet device in the agent: its actor, and where its hardware was at the last scan. */
export class Device {
  /** Replaced only when it differs, so it can be compared by identity. */
  description: Description;
  /** The actions and hooks that the config gives it now. An attempt keeps those that it began with. */
  actions!: DeviceActions;
  status: DeviceStatus = { status: "absent" };
  /** Its hardware, as of the last scan. */
  resolved: ResolvedDevice;
  #downtime: Downtime | undefined;
  #booted: NodeJS.Timeout | undefined;
  #lock: DeviceLock | undefined;
  readonly #actor: Actor<typeof deviceMachine> = createActor(deviceMachine).start();
  readonly #owner: DeviceOwner;

  constructor(resolved: ResolvedDevice, owner: DeviceOwner) {
    this.resolved = resolved;
    this.#owner = owner;
    this.description = this.#describeDevice();
    let wasInUse = false;
    this.#actor.subscribe((snapshot) => {
      if (wasInUse && !this.inUse) owner.deviceFreed(this);
      wasInUse = this.inUse;
      if (isDeepStrictEqual(statusOf(snapshot), this.status)) return;
      const both = [this.status, statusOf(snapshot)];
      this.status = statusOf(snapshot);
      // The server already knows who holds a device, so ready/busy changes trigger no heartbeat.
      const sameDelay = both[0]?.delay === both[1]?.delay;
      if (sameDelay && both.every(({ status }) => status === "ready" || status === "busy")) return;
      owner.deviceChanged(this, "status");
    });
  }

  /** Whether it is locked, or rebooting after that. Whatever appears in its socket meanwhile is taken to be it. */
  get inUse(): boolean {
    return this.#actor.getSnapshot().value.use !== "free";
  }

  /** Set from when `power` switches it off until it has had time to boot. Nothing counts against it meanwhile. */
  get downtime(): Downtime | undefined {
    return this.resolved.spec.power && this.#downtime;
  }

  /** `booting` ends by itself, after `bootMs`. */
  expectDown(downtime: Downtime | undefined, bootMs = 0): void {
    clearTimeout(this.#booted);
    this.#downtime = downtime;
    if (downtime === "booting") this.#booted = setTimeout(() => this.expectDown(undefined), bootMs).unref();
    this.update(this.resolved);
  }

  /** Tells the server why its work is held back, if `wait` takes more than a moment. */
  async delayFor<Result>(reason: DeviceDelay, wait: Promise<Result>): Promise<Result> {
    this.#actor.send({ type: "delay", reason });
    try {
      return await wait;
    } finally {
      if (this.#actor.getSnapshot().status === "active") this.#actor.send({ type: "resume" });
    }
  }

  /** The host's other devices. */
  get neighbours(): Device[] {
    return [...this.#owner.devices.values()].filter((device) => device !== this);
  }

  update(resolved: ResolvedDevice): void {
    this.resolved = resolved;
    this.#lock?.closeMissingPorts(resolved);
    const description = this.#describeDevice();
    if (!isDeepStrictEqual(description, this.description)) {
      this.description = description;
      this.#owner.deviceChanged(this, "description");
    }
    // A scan that could not read the hardware says nothing about it.
    if (resolved.parts.some(({ usb }) => usb?.unreadable)) return;
    const enumeration = resolved.parts.map(({ usb }) => `${usb?.busPath}@${usb?.address}`).join();
    const fault = resolved.fault && printableText(resolved.fault, FAULT_LENGTH);
    // Parts that have no power are no fault.
    const unpowered = this.downtime && resolved.parts.some(({ present, spec }) => !present && !spec.optional);
    this.#actor.send(resolved.present && !unpowered ? { type: "seen", enumeration, fault } : { type: "gone" });
  }

  /** Locks the device, attached or not, so that a power cycle can bring it back. Throws if it is already locked. */
  acquire(): DeviceLock {
    const { name } = this.resolved.spec;
    if (this.#actor.getSnapshot().status !== "active") throw new Problem(`${name} is no longer a device of this host.`);
    if (this.#lock) throw new Problem(`${name} is in use. Wait for its work to end.`);
    if (this.resolved.conflicting) throw new Problem(`${name} cannot be used. ${this.resolved.fault}`);
    const rescan = (): Promise<ResolvedDevice> => this.#owner.refresh(this).then(() => this.resolved);
    const { remotePorts } = this.#owner;
    const endUses = this.resolved.parts.flatMap(({ spec }) => remotePorts.get(spec.path)?.use() ?? []);
    this.#lock = new DeviceLock(name, remotePorts, rescan, async () => {
      for (const endUse of endUses) endUse();
      // The last action may have ended with a reset that no scan has seen yet.
      const { parts } = await rescan();
      const rebooting = parts.some(
        ({ record, usb }) => record && (!usb || keyOf(usb) !== keyOf(record) || isBootloader(usb)),
      );
      this.#lock = undefined;
      this.#actor.send({ type: "release", rebooting });
    });
    this.#actor.send({ type: "acquire" });
    return this.#lock;
  }

  async stop(): Promise<void> {
    clearTimeout(this.#booted);
    await this.#lock?.release();
    this.#actor.stop();
  }

  /** Also updates `actions`, which depend on the labels. */
  #describeDevice(): Description {
    const description = describeDevice(this.resolved, this.downtime);
    this.actions = deviceActionsOf(this.#owner.config, description.labels ?? {}, this.resolved.spec);
    return {
      ...description,
      ...actionNames(this.actions),
      reservation_limit_ms: this.actions.byName.get(RESERVE)?.timeout,
      signatures: publishedSignatures([...this.actions.byName.values()]),
    };
  }
}
