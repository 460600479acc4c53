import pLimit from "p-limit";
import type { Logger } from "pino";
import type { Connection } from "../../client/transport/connection.ts";
import type { Device as EnrolledDevice } from "../../schemas/entities/fleet.ts";
import { isRetryable, MusterError, messageOf } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { isProblem } from "../../system/bugs.ts";
import { pagesOf } from "../../system/pages.ts";
import { hasCode } from "../connection/server-link.ts";
import type { Description } from "../discovery/description.ts";
import { type KnownUsb, restoreKnownUsb } from "../discovery/known-usb.ts";
import type { Device } from "./device.ts";
import type { Inventory } from "./inventory.ts";

const RETRY_MS = 5000;

/** Keeps the server's descriptions in step with the inventory, and knows each device's id. */
export class DeviceEnrollment {
  /** By local reference. */
  readonly ids = new Map<string, string>();
  /** By id. */
  readonly localRefs = new Map<string, string>();
  /** Whether the server's device list has been read. Until then identities are guesses, neither enrolled nor saved. */
  synced = false;
  #connection: Connection<"host"> | undefined;
  #sent = new WeakSet<Description>();
  #postponed: Description[] = [];
  #retry: NodeJS.Timeout | undefined;
  #lastRefusal = "";
  readonly #mutex = pLimit(1);
  readonly #inventory: Inventory;
  readonly #cached: KnownUsb[];
  readonly #log: Logger;
  readonly #onChange: () => void;

  constructor(inventory: Inventory, cached: KnownUsb[], log: Logger, onChange: () => void) {
    this.#inventory = inventory;
    this.#cached = cached;
    this.#log = log;
    this.#onChange = onChange;
  }

  /** Calls run one at a time, so an older description never overwrites a newer one. */
  enroll(connection: Connection<"host">): Promise<void> {
    return this.#mutex(() => this.#enrollChanged(connection));
  }

  stop(): void {
    clearTimeout(this.#retry);
  }

  async #enrollChanged(connection: Connection<"host">): Promise<void> {
    if (connection !== this.#connection) this.#sent = new WeakSet();
    this.#connection = connection;
    if (!this.synced) await this.#restoreKnownUsb(connection);
    if (!this.synced) return;
    const due = [...this.#inventory.devices.values()].filter(
      ({ description, resolved }) =>
        !this.#sent.has(description) &&
        // Hardware that was unplugged before it could be enrolled is left out of the fleet.
        (resolved.present || resolved.spec.identity === "config" || this.ids.has(description.local_ref)),
    );
    await Promise.all(due.map((device) => this.#enrollOne(connection, device)));
  }

  async #restoreKnownUsb(connection: Connection<"host">): Promise<void> {
    try {
      const enrolled: EnrolledDevice[] = [];
      const pages = pagesOf((cursor) =>
        connection.request("devices/list", { limit: limits.pageItems, cursor: cursor ?? null }),
      );
      for await (const page of pages) enrolled.push(...page);
      for (const device of enrolled) this.#learn(device.local_ref, device.device_id);
      await this.#inventory.reidentify(restoreKnownUsb(enrolled, this.#cached));
      // The server remembers which devices an earlier agent switched off.
      for (const { local_ref, driver } of enrolled)
        if (driver.metadata?.power === "off") this.#inventory.devices.get(local_ref)?.expectDown("off");
      this.synced = true;
    } catch (error) {
      // The connection handles an outage. A rate limit is only postponed, so that heartbeats go on.
      if (!isProblem(error) || hasCode(error, "unavailable")) throw error;
      this.#postpone(error);
    }
  }

  async #enrollOne(connection: Connection<"host">, { description }: Device): Promise<void> {
    try {
      const { device_id } = await connection.request("devices/enroll", description);
      if (this.ids.get(description.local_ref) !== device_id) {
        this.#learn(description.local_ref, device_id);
        this.#log.info(`Enrolled ${description.name} as ${device_id}.`);
        this.#onChange();
      }
    } catch (error) {
      if (hasCode(error, "rate_limited", "internal")) {
        this.#postponed.push(description);
        this.#postpone(error);
      } else if (isRetryable(error) || !isProblem(error)) throw error;
      else this.#log.error(`The server refused the device ${description.name}. ${messageOf(error)}`);
    }
    this.#sent.add(description);
  }

  #learn(localRef: string, deviceId: string): void {
    this.localRefs.delete(this.ids.get(localRef) ?? "");
    this.ids.set(localRef, deviceId);
    this.localRefs.set(deviceId, localRef);
  }

  #postpone(refusal: unknown): void {
    const reason = messageOf(refusal);
    if (reason !== this.#lastRefusal) this.#log.warn(`Some devices will be enrolled later. ${reason}`);
    this.#lastRefusal = reason;
    const wait = (refusal instanceof MusterError && refusal.retryAfterMs) || RETRY_MS;
    this.#retry ??= setTimeout(() => {
      this.#retry = undefined;
      for (const description of this.#postponed.splice(0)) this.#sent.delete(description);
      this.#onChange();
    }, wait).unref();
  }
}
