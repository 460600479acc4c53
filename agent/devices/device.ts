import { isDeepStrictEqual } from "node:util";
import { type Actor, createActor } from "xstate";
import { Problem } from "../../schemas/errors.ts";
import { reportBug } from "../../system/bugs.ts";
import { announce, type DeviceActions, deviceActionsOf } from "../config/actions-of-device.ts";
import type { AgentConfig } from "../config/schema.ts";
import { isBootloader } from "../discovery/classify.ts";
import { type Description, describe } from "../discovery/description.ts";
import type { ResolvedDevice } from "../discovery/resolve-devices.ts";
import { printableText } from "../discovery/usb-device.ts";
import { keyOf } from "../discovery/usb-identity.ts";
import { DeviceLock } from "./device-lock.ts";
import { type DeviceStatus, deviceMachine, statusOf } from "./machine.ts";

const FAULT_LENGTH = 512;

export interface Surroundings {
  config(): AgentConfig;
  /** Resolves once a scan begun after the call has reached every device. */
  rescan(): Promise<void>;
  changed(device: Device, what: "description" | "status"): void;
}

/** One fleet device in the agent: its actor, and where its hardware was at the last scan. */
export class Device {
  /** Replaced only when it differs, so it can be compared by identity. */
  description: Description;
  /** What the config lets it do now. Work keeps the one that it began with. */
  repertoire!: DeviceActions;
  status: DeviceStatus = { status: "absent" };
  #placement: ResolvedDevice;
  #hold: DeviceLock | undefined;
  readonly #actor: Actor<typeof deviceMachine> = createActor(deviceMachine).start();
  readonly #surroundings: Surroundings;

  constructor(placement: ResolvedDevice, surroundings: Surroundings) {
    this.#placement = placement;
    this.#surroundings = surroundings;
    this.description = this.#describe();
    let wasInUse = false;
    this.#actor.subscribe((snapshot) => {
      // A change of config that waited for the work to end applies now.
      if (wasInUse && !this.inUse) surroundings.rescan().catch(reportBug);
      wasInUse = this.inUse;
      if (isDeepStrictEqual(statusOf(snapshot), this.status)) return;
      const both = [this.status, statusOf(snapshot)];
      this.status = statusOf(snapshot);
      // The server knows who holds a device, so work is not worth two heartbeats of its own.
      if (both.every(({ status }) => status === "ready" || status === "busy")) return;
      surroundings.changed(this, "status");
    });
  }

  get placement(): ResolvedDevice {
    return this.#placement;
  }

  /** Whether whatever appears in its socket is taken to be this device. */
  get inUse(): boolean {
    return this.#actor.getSnapshot().value.use !== "free";
  }

  update(placement: ResolvedDevice): void {
    this.#placement = placement;
    this.#hold?.follow(placement);
    const description = this.#describe();
    if (!isDeepStrictEqual(description, this.description)) {
      this.description = description;
      this.#surroundings.changed(this, "description");
    }
    // A scan that could not read the hardware says nothing about it.
    if (placement.parts.some(({ usb }) => usb?.unreadable)) return;
    const enumeration = placement.parts.map(({ usb }) => `${usb?.busPath}@${usb?.address}`).join();
    const fault = placement.fault && printableText(placement.fault, FAULT_LENGTH);
    this.#actor.send(placement.present ? { type: "seen", enumeration, fault } : { type: "gone" });
  }

  /** Takes the device, attached or not, so that a power cycle can bring it back. Throws if it is already held. */
  acquire(): DeviceLock {
    const { name } = this.#placement.blueprint;
    if (this.#actor.getSnapshot().status !== "active") throw new Problem(`${name} is no longer a device of this host.`);
    if (this.#hold) throw new Problem(`${name} is in use. Wait for its work to end.`);
    if (this.#placement.contested) throw new Problem(`${name} cannot be used. ${this.#placement.fault}`);
    const look = (): Promise<ResolvedDevice> => this.#surroundings.rescan().then(() => this.#placement);
    this.#hold = new DeviceLock(name, look, async () => {
      // The work's last act may have been a reset that no scan has seen yet.
      const { parts } = await look();
      const midway = parts.some(
        ({ record, usb }) => record && (!usb || keyOf(usb) !== keyOf(record) || isBootloader(usb)),
      );
      this.#hold = undefined;
      this.#actor.send({ type: "release", midway });
    });
    this.#actor.send({ type: "acquire" });
    return this.#hold;
  }

  async stop(): Promise<void> {
    await this.#hold?.release();
    this.#actor.stop();
  }

  /** Also renews the repertoire, which follows from the labels. */
  #describe(): Description {
    const description = describe(this.#placement);
    const simulated = description.driver.type === "simulated";
    this.repertoire = deviceActionsOf(this.#surroundings.config(), description.labels ?? {}, simulated);
    return { ...description, ...announce(this.repertoire) };
  }
}
