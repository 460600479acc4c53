import type { Logger } from "pino";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { isLibraryError, reportUnless, settled } from "../../system/bugs.ts";
import type { AgentConfig } from "../config/schema.ts";
import type { KnownUsb } from "../discovery/known-usb.ts";
import { type Platform, scanUsb } from "../discovery/platform.ts";
import { resolveDevices } from "../discovery/resolve-devices.ts";
import type { UsbDevice } from "../discovery/usb-device.ts";
import { Device, type Surroundings } from "./device.ts";

/** The agent's devices, kept in step with the hardware and the config. It knows nothing of the server. */
export class Inventory {
  /** By local reference. */
  readonly devices = new Map<string, Device>();
  config: AgentConfig;
  #known: KnownUsb[];
  #attached: UsbDevice[] = [];
  #failure: string | undefined;
  #scans: Promise<unknown> = Promise.resolve();
  #nextScan: Promise<void> | undefined;
  readonly #platform: Platform;
  readonly #surroundings: Surroundings;
  readonly #log: Logger;
  readonly #onChange: () => void;

  /** `onChange` is called when a device comes or goes, or its description or status differs. */
  constructor(platform: Platform, config: AgentConfig, known: KnownUsb[], log: Logger, onChange: () => void) {
    this.#platform = platform;
    this.config = config;
    this.#known = known;
    this.#log = log;
    this.#onChange = onChange;
    this.#surroundings = {
      config: () => this.config,
      rescan: () => this.rescan(),
      changed: ({ description, status }, what) => {
        if (what === "status" && status.fault) log.warn(`Device ${description.name} has a fault. ${status.fault}`);
        else if (what === "status") log.info(`Device ${description.name} is ${status.status}.`);
        onChange();
      },
    };
  }

  get known(): KnownUsb[] {
    return this.#known;
  }

  /** Scans run one at a time, and callers that wait share the next. */
  rescan(): Promise<void> {
    this.#nextScan ??= this.#enqueue(() => {
      this.#nextScan = undefined;
      return this.#scan();
    });
    return this.#nextScan;
  }

  /** Forgets whatever was concluded so far, and identifies the hardware again from these records. */
  startOver(known: KnownUsb[]): Promise<void> {
    return this.#enqueue(() => {
      this.#known = known;
      return this.#scan({ afresh: true });
    });
  }

  async stop(): Promise<void> {
    await this.#scans;
    await Promise.all([...this.devices.values()].map((device) => device.stop()));
  }

  #enqueue(work: () => Promise<void>): Promise<void> {
    const done = this.#scans.then(work);
    this.#scans = settled(done);
    return done;
  }

  /** A failed scan is not an empty one: what was attached is taken to be still there, but unreadable. */
  async #lookAtUsb(): Promise<void> {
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

  async #scan({ afresh = false } = {}): Promise<void> {
    await this.#lookAtUsb();
    const current = [...this.devices];
    const { known, placements } = resolveDevices({
      config: this.config,
      devices: this.#attached,
      devRoot: this.#platform.devRoot,
      known: this.#known,
      earlier: afresh ? undefined : new Map(current.map(([localRef, device]) => [localRef, device.placement])),
      inUse: new Set(current.filter(([, device]) => device.inUse).map(([localRef]) => localRef)),
    });
    this.#known = known;
    const dropped = current.filter(([localRef]) => !placements.has(localRef));
    for (const [localRef] of dropped) this.devices.delete(localRef);
    for (const [localRef, placement] of placements) {
      const device = this.devices.get(localRef) ?? new Device(placement, this.#surroundings);
      this.devices.set(localRef, device);
      device.update(placement);
    }
    if (dropped.length > 0 || this.devices.size !== current.length) this.#onChange();
    await Promise.all(dropped.map(([, device]) => device.stop()));
  }
}
