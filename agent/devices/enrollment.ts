import type { Logger } from "pino";
import type { Connection } from "../../client/transport/connection.ts";
import type { Device as EnrolledDevice } from "../../schemas/entities/fleet.ts";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { settled } from "../../system/bugs.ts";
import type { Description } from "../discovery/description.ts";
import { type KnownUsb, recall } from "../discovery/known-usb.ts";
import type { Device } from "./device.ts";
import type { Inventory } from "./inventory.ts";

const RETRY_MS = 5000;

function isOutage(error: unknown): boolean {
  return !(error instanceof Problem) || (error instanceof MusterError && error.code === "unavailable");
}

async function listOwnDevices(connection: Connection<"host">): Promise<EnrolledDevice[]> {
  const devices: EnrolledDevice[] = [];
  let cursor: string | null = null;
  do {
    const page: { items: EnrolledDevice[]; cursor: string | null } = await connection.request("devices/list", {
      limit: limits.pageItems,
      cursor,
    });
    devices.push(...page.items);
    cursor = page.cursor;
  } while (cursor);
  return devices;
}

/** Keeps the server's descriptions in step with the inventory, and knows each device's id. */
export class Enrollment {
  /** By local reference. */
  readonly ids = new Map<string, string>();
  /** Until the server has said what it knows, identities are guesses, and are neither enrolled nor saved. */
  recalled = false;
  #connection: Connection<"host"> | undefined;
  #sent = new WeakSet<Description>();
  #postponed: Description[] = [];
  #retry: NodeJS.Timeout | undefined;
  #lastRefusal = "";
  #turns: Promise<unknown> = Promise.resolve();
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

  /** Calls take turns, so an older description never overtakes a newer one. */
  enroll(connection: Connection<"host">): Promise<void> {
    const done = this.#turns.then(() => this.#enrollChanged(connection));
    this.#turns = settled(done);
    return done;
  }

  stop(): void {
    clearTimeout(this.#retry);
  }

  async #enrollChanged(connection: Connection<"host">): Promise<void> {
    if (connection !== this.#connection) this.#sent = new WeakSet();
    this.#connection = connection;
    if (!this.recalled) await this.#recall(connection);
    if (!this.recalled) return;
    const due = [...this.#inventory.devices.values()].filter(
      ({ description, placement }) =>
        !this.#sent.has(description) &&
        // Hardware that came and went before it could be enrolled would only be a ghost in the fleet.
        (placement.present || placement.blueprint.identity === "config" || this.ids.has(description.local_ref)),
    );
    await Promise.all(due.map((device) => this.#enrollOne(connection, device)));
  }

  async #recall(connection: Connection<"host">): Promise<void> {
    try {
      const enrolled = await listOwnDevices(connection);
      for (const device of enrolled) this.ids.set(device.local_ref, device.device_id);
      await this.#inventory.startOver(recall(enrolled, this.#cached));
      this.recalled = true;
    } catch (error) {
      if (isOutage(error)) throw error;
      this.#postpone(error);
    }
  }

  async #enrollOne(connection: Connection<"host">, { description }: Device): Promise<void> {
    try {
      const { device_id } = await connection.request("devices/enroll", description);
      if (this.ids.get(description.local_ref) !== device_id) {
        this.ids.set(description.local_ref, device_id);
        this.#log.info(`Enrolled ${description.name} as ${device_id}.`);
        this.#onChange();
      }
    } catch (error) {
      if (isOutage(error)) throw error;
      if (error instanceof MusterError && (error.code === "rate_limited" || error.code === "internal")) {
        this.#postponed.push(description);
        this.#postpone(error);
      } else this.#log.error(`The server refused the device ${description.name}. ${messageOf(error)}`);
    }
    this.#sent.add(description);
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
