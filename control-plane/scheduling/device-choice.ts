import { setTimeout as sleep } from "node:timers/promises";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import { pagesOf } from "../../system/pages.ts";
import type { DeviceRecord, DeviceStore } from "../model/device.ts";
import { blockingProblem, type HostStore } from "../model/host.ts";
import { requirementConditions } from "../model/labels.ts";
import { isReservation, type WorkRecord } from "../model/work.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import { canRun } from "./eligibility.ts";
import type { OpenTasks } from "./open-tasks.ts";
import type { Demand, QueuedDemand } from "./queue.ts";
import type { RecentRuns } from "./recent-runs.ts";
import { nextTrialAt } from "./suspicion.ts";
import { hasHealthyMatch } from "./waiting-reasons.ts";

const ANSWER_LASTS_MS = 1000;
/** The first few devices usually give the answer. */
const FIRST_PAGE = 16;
const LATER_PAGES = 1000;
/** How long a free device is given to take work that an uncompared one could have. */
const HEAD_START_MS = 2000;
const LONG_RESERVATION_MS = 300_000;
/** A command may be somebody's shell, and one failed attempt is too little to wait days for. */
const LONG_FOR_RETRY_MS = 3_600_000;

/** What counts against a device, as bits. The lower the sum, the better the device. */
export const UNCOMPARED = 1;
const TRIED = 2;
export const SUSPECT = 4;
const ABSENT = 8;

interface Parts {
  tasks: OpenTasks;
  hosts: HostStore;
  devices: DeviceStore;
  recentRuns: RecentRuns;
  handleError: ErrorHandler;
  /** Called when `allows` may give another answer for a demand. */
  onChange(demand: QueuedDemand): void;
}

/** `UNCOMPARED`: the device keeps failing this work, and no peer has had it since. */
export function doubtAbout(recentRuns: RecentRuns, deviceId: string, action: string, selector: string): number {
  const finding = recentRuns.findingFor(deviceId, action, selector);
  if (!finding) return 0;
  if (finding.suspect) return Date.now() < nextTrialAt(finding) ? SUSPECT : 0;
  return finding.passing + finding.running + finding.failing === 0 ? UNCOMPARED : 0;
}

function heldForMs({ attempts, created_at }: WorkRecord): number {
  return Date.now() - (attempts.at(-1)?.started_at ?? created_at).getTime();
}

/** A lost task, or a person's reservation, may keep its device for days. */
export function mayStayForLong(holder: WorkRecord): boolean {
  if (isFinal(holder.state)) return true;
  return isReservation(holder) && !holder.runs_command && heldForMs(holder) > LONG_RESERVATION_MS;
}

/** Whether a busy device is waited for, by its rank and that of a free one. Being uncompared is no evidence. */
function isWorthWaitingFor(holder: WorkRecord, free: number, busy: number): boolean {
  if (free - busy === UNCOMPARED || mayStayForLong(holder)) return false;
  return free >= SUSPECT || heldForMs(holder) < LONG_FOR_RETRY_MS;
}

/**
 * Keeps a selector's work from a device that has something against it, while a better match, on any server, can take the
 * work in its turn. A device with nothing against it costs no query.
 */
export class DeviceChoice {
  readonly #parts: Parts;
  /** By the sum of what counts against a device. */
  readonly #answers = new WeakMap<Demand, Map<number, boolean>>();
  readonly #headStartEnds = new WeakMap<Demand, number>();

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  /** For a device that could run the work. If that takes a query, it is false until the database has answered. */
  allows(device: DeviceRecord, demand: QueuedDemand): boolean {
    const rank = demand.deviceId === undefined ? this.#rank(device, demand) : 0;
    if (rank === 0 || (rank === UNCOMPARED && this.#headStartIsOver(demand))) return true;
    const answers = this.#answers.get(demand) ?? new Map<number, boolean>();
    this.#answers.set(demand, answers);
    if (!answers.has(rank)) void this.#query(demand, rank, answers);
    return answers.get(rank) === true;
  }

  #rank({ _id, state }: DeviceRecord, { action, selector, tried }: QueuedDemand): number {
    if (state.presence !== "online") return ABSENT;
    return doubtAbout(this.#parts.recentRuns, _id, action, selector) + (tried.includes(_id) ? TRIED : 0);
  }

  #headStartIsOver(demand: Demand): boolean {
    const ends = this.#headStartEnds.get(demand) ?? performance.now() + HEAD_START_MS;
    this.#headStartEnds.set(demand, ends);
    return performance.now() >= ends;
  }

  async #query(demand: QueuedDemand, rank: number, answers: Map<number, boolean>): Promise<void> {
    const { devices, handleError, onChange } = this.#parts;
    answers.set(rank, false);
    try {
      answers.set(rank, !(await (rank === ABSENT ? hasHealthyMatch(devices, demand) : this.#hasBetter(demand, rank))));
      onChange(demand);
    } catch (error) {
      handleError(error);
    }
    await sleep(ANSWER_LASTS_MS, undefined, { ref: false });
    answers.delete(rank);
    onChange(demand);
  }

  async #hasBetter(demand: QueuedDemand, rank: number): Promise<boolean> {
    const { tasks, hosts, devices } = this.#parts;
    const inService = { actions: demand.action, "state.admission": "enrolled", "state.presence": "online" };
    const conditions = [...requirementConditions(demand.requirements), inService];
    const isBetter = async (device: DeviceRecord): Promise<boolean> => {
      const own = this.#rank(device, demand);
      const holder = tasks.holderOf(device._id);
      if (own >= rank || (holder && !isWorthWaitingFor(holder, rank, own))) return false;
      const host = await hosts.get(device.host_id);
      return canRun(host, device, demand) && !blockingProblem(host);
    };
    const pages = pagesOf((cursor) => devices.page(conditions, { limit: cursor ? LATER_PAGES : FIRST_PAGE, cursor }));
    for await (const page of pages) if ((await Promise.all(page.map(isBetter))).includes(true)) return true;
    return false;
  }
}
