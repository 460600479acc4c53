import { ATTACHED, type DeviceRecord, type DeviceStore } from "../model/device.ts";
import type { HostStore } from "../model/host.ts";
import type { Decide } from "../storage/entity.ts";
import { concludeCheck, findFormerDevice } from "./moves.ts";

/** A host that has died shows its devices as attached until it has missed three heartbeats. */
const HEARTBEATS_TO_WAIT = 4;

export interface MoveContext {
  hosts: HostStore;
  devices: DeviceStore;
  heartbeatMs: number;
}

interface Outcome {
  /** The change that ends the check. Without one, it is repeated at the next heartbeat. */
  conclude?: Decide<DeviceRecord>;
  /** The device may be a quarantined board, so it must get no work yet, nor come online. */
  holdBack?: boolean;
}

/** Checks one host's devices for moves, at the heartbeats that report them attached. */
export class MoveChecks {
  readonly #context: MoveContext;
  /** Since when each device has shared its serial with one that shows as attached, on the monotonic clock. */
  readonly #waiting = new Map<string, number>();

  constructor(context: MoveContext) {
    this.#context = context;
  }

  async check(device: DeviceRecord): Promise<Outcome> {
    const { devices, heartbeatMs } = this.#context;
    const finding = await findFormerDevice(this.#context, device);
    if (finding?.twin) {
      const { twin } = finding;
      const since = this.#waiting.get(device._id) ?? performance.now();
      this.#waiting.set(device._id, since);
      if (performance.now() - since < HEARTBEATS_TO_WAIT * heartbeatMs)
        return { holdBack: twin.quarantine !== undefined };
    }
    const move = finding?.twin ? undefined : finding;
    // The old device is checked if it returns, so that a board which goes back brings its quarantine along too.
    if (move) await devices.update(move.from._id, ({ move_check }) => (move_check ? undefined : { move_check: true }));
    else if (device.connection > 0) await this.#unlinkAttached(device._id);
    this.#waiting.delete(device._id);
    return { conclude: (stored) => concludeCheck(stored, move) };
  }

  /** A device that is attached at the same time as the one that it seemed to be is another board. */
  async #unlinkAttached(id: string): Promise<void> {
    const { devices } = this.#context;
    for await (const { _id } of devices.collection.find({ "moved.from": id, ...ATTACHED }))
      await devices.update(_id, ({ moved }) => (moved?.from === id ? { moved: undefined } : undefined));
  }
}
