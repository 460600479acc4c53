import { isDeepStrictEqual } from "node:util";
import pLimit from "p-limit";
import type { Logger } from "pino";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { isLibraryError, reportBug, reportUnless } from "../../system/bugs.ts";
import type { AgentConfig } from "../config/schema.ts";
import { declaredSpec } from "../discovery/device-spec.ts";
import type { KnownUsb } from "../discovery/known-usb.ts";
import { type Platform, scanUsb } from "../discovery/platform.ts";
import { isSameResolution, type Resolution, resolveDevices } from "../discovery/resolve-devices.ts";
import type { UsbDevice } from "../discovery/usb-device.ts";
import { Device, type DeviceOwner } from "./device.ts";
import { RemotePorts } from "./remote-ports.ts";

/** The agent's devices, kept in step with the hardware and the config. It knows nothing of the server. */
export class Inventory implements DeviceOwner {
  /** By local reference. */
  readonly devices = new Map<string, Device>();
  readonly remotePorts: RemotePorts;
  config: AgentConfig;
  known: KnownUsb[];
  #attached: UsbDevice[] = [];
  /** Undefined while a scan is under way. */
  #lastScan: (Pick<Resolution, "resolveAgain"> & { config: AgentConfig }) | undefined;
  /** The devices that were in use when something changed, and so may have kept a spec or hardware that is out of date. */
  readonly #heldBack = new WeakSet<Device>();
  #failure: string | undefined;
  #stopped = false;
  readonly #mutex = pLimit(1);
  #nextScan: Promise<void> | undefined;
  readonly #platform: Platform;
  readonly #log: Logger;
  readonly #onChange: () => void;

  /** `onChange` is called when a device comes or goes, or its description or status differs. */
  constructor(platform: Platform, config: AgentConfig, known: KnownUsb[], log: Logger, onChange: () => void) {
    this.#platform = platform;
    this.config = config;
    this.known = known;
    this.#log = log;
    this.#onChange = onChange;
    this.remotePorts = new RemotePorts(log, () => void this.rescan().catch(reportBug));
  }

  deviceChanged({ description, status }: Device, what: "description" | "status"): void {
    if (what === "status" && status.fault) this.#log.warn(`Device ${description.name} has a fault. ${status.fault}`);
    else if (what === "status") this.#log.info(`Device ${description.name} is ${status.status}.`);
    this.#onChange();
  }

  /** Scans run one at a time, and callers that wait share the next. */
  rescan(): Promise<void> {
    this.#nextScan ??= this.#mutex(() => {
      this.#nextScan = undefined;
      return this.#scan();
    });
    return this.#nextScan;
  }

  /** Reads one device afresh. Only if anything may have changed does that take a scan, whose cost grows with the host. */
  async refresh({ resolved }: Device): Promise<void> {
    const last = this.#lastScan;
    const unchanged =
      last?.config === this.config &&
      resolved.parts.every(({ present }) => present) &&
      (await this.#platform.usb.isUnchanged(resolved.parts.flatMap(({ usb }) => usb ?? []))) &&
      last === this.#lastScan &&
      isSameResolution(last.resolveAgain(resolved), resolved);
    if (!unchanged) await this.rescan();
  }

  deviceFreed(device: Device): void {
    if (this.#heldBack.delete(device)) this.rescan().catch(reportBug);
  }

  /** Discards the identities found so far, and identifies the hardware again from these records. */
  reidentify(known: KnownUsb[]): Promise<void> {
    return this.#mutex(() => {
      this.known = known;
      return this.#scan({ fromScratch: true });
    });
  }

  async stop(): Promise<void> {
    await this.#mutex(() => {});
    await Promise.all([...this.devices.values()].map((device) => device.stop()));
    this.#stopped = true;
    await this.#mutex(() => this.remotePorts.keep([]));
  }

  /** After a failed scan, the devices that were attached are kept, and marked unreadable. */
  async #scanUsb(): Promise<void> {
    try {
      this.#attached = await scanUsb(this.#platform);
      this.#failure = undefined;
    } catch (error) {
      reportUnless(error instanceof Problem ? (error.cause ?? error) : error, isLibraryError);
      const unreadable = messageOf(error);
      if (unreadable !== this.#failure) this.#log.warn(`${unreadable} USB devices stay as they were until that ends.`);
      this.#failure = unreadable;
      this.#attached = this.#attached.map((device) => ({ ...device, unreadable }));
    }
  }

  async #scan({ fromScratch = false } = {}): Promise<void> {
    if (this.#stopped) return;
    const [earlierConfig, earlierAttached] = [this.#lastScan?.config, this.#attached];
    this.#lastScan = undefined;
    await this.#scanUsb();
    const current = [...this.devices];
    const specsInUse = current.flatMap(([, device]) => (device.inUse ? device.resolved.spec : []));
    const { config } = this;
    const declared = config.devices.map((device) => declaredSpec(config, device));
    await this.remotePorts.keep([...declared, ...specsInUse]);
    const { known, resolvedDevices, resolveAgain } = resolveDevices({
      config,
      devices: this.#attached,
      devRoot: this.#platform.devRoot,
      known: this.known,
      remoteState: this.remotePorts.stateOf,
      earlier: fromScratch ? undefined : new Map(current.map(([localRef, device]) => [localRef, device.resolved])),
      inUse: new Set(current.filter(([, device]) => device.inUse).map(([localRef]) => localRef)),
    });
    this.known = known;
    this.#lastScan = { resolveAgain, config };
    const changed =
      config !== earlierConfig ||
      !isDeepStrictEqual(this.#attached, earlierAttached) ||
      current.some(([localRef, { resolved }]) => {
        const now = resolvedDevices.get(localRef);
        return !now || !isSameResolution(now, resolved);
      });
    if (changed) for (const [, device] of current) if (device.inUse) this.#heldBack.add(device);
    const dropped = current.filter(([localRef]) => !resolvedDevices.has(localRef));
    for (const [localRef] of dropped) this.devices.delete(localRef);
    for (const [localRef, resolved] of resolvedDevices) {
      const device = this.devices.get(localRef) ?? new Device(resolved, this);
      this.devices.set(localRef, device);
      device.update(resolved);
    }
    if (dropped.length > 0 || this.devices.size !== current.length) this.#onChange();
    await Promise.all(dropped.map(([, device]) => device.stop()));
  }
}
