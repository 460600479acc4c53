import { setTimeout as sleep } from "node:timers/promises";
import type { DeviceStore } from "../model/device.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { Demand } from "./queue.ts";
import { hasHealthyMatch } from "./waiting-reasons.ts";

const ANSWER_LASTS_MS = 1000;

/** A selector falls back to an absent device only while no matching device, on any server, is attached and healthy. */
export class AbsentFallback {
  readonly #answers = new WeakMap<Demand, boolean>();
  readonly #devices: DeviceStore;
  readonly #handleError: ErrorHandler;
  readonly #onChange: (demand: Demand) => void;

  /** `onChange` is called when `allows` may give another answer for a demand. */
  constructor(devices: DeviceStore, handleError: ErrorHandler, onChange: (demand: Demand) => void) {
    this.#devices = devices;
    this.#handleError = handleError;
    this.#onChange = onChange;
  }

  /** False until the database has answered. */
  allows(demand: Demand): boolean {
    if (!this.#answers.has(demand)) void this.#query(demand);
    return this.#answers.get(demand) === true;
  }

  async #query(demand: Demand): Promise<void> {
    this.#answers.set(demand, false);
    try {
      this.#answers.set(demand, !(await hasHealthyMatch(this.#devices, demand)));
      this.#onChange(demand);
    } catch (error) {
      this.#handleError(error);
    }
    await sleep(ANSWER_LASTS_MS, undefined, { ref: false });
    this.#answers.delete(demand);
    this.#onChange(demand);
  }
}
