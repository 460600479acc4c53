import { setTimeout as sleep } from "node:timers/promises";
import type { DeviceStore } from "../model/device.ts";
import type { Explain } from "../requests/failures.ts";
import type { Demand } from "./queue.ts";
import { hasHealthyMatch } from "./waiting.ts";

const ANSWER_LASTS_MS = 1000;

/** A selector settles for an absent device only while no match is attached and healthy, on any server. */
export class AbsentFallback {
  readonly #answers = new WeakMap<Demand, boolean>();
  readonly #devices: DeviceStore;
  readonly #explain: Explain;
  readonly #onChange: (demand: Demand) => void;

  /** `onChange` is told when it is worth asking again about a demand. */
  constructor(devices: DeviceStore, explain: Explain, onChange: (demand: Demand) => void) {
    this.#devices = devices;
    this.#explain = explain;
    this.#onChange = onChange;
  }

  /** False until the database has answered. */
  allows(demand: Demand): boolean {
    if (!this.#answers.has(demand)) void this.#look(demand);
    return this.#answers.get(demand) === true;
  }

  async #look(demand: Demand): Promise<void> {
    this.#answers.set(demand, false);
    try {
      this.#answers.set(demand, !(await hasHealthyMatch(this.#devices, demand)));
      this.#onChange(demand);
    } catch (error) {
      this.#explain(error);
    }
    await sleep(ANSWER_LASTS_MS, undefined, { ref: false });
    this.#answers.delete(demand);
    this.#onChange(demand);
  }
}
