import type { Collection } from "mongodb";
import type { Database } from "../storage/database.ts";

const ID = { _id: "overdue" };
/** The deadlines that are nearest to their cap are kept. The rest get their turn as those pass. */
const MOST_ENTRIES = 2000;

/** A deadline's identity, and for how many milliseconds a server has served since it was due. */
export type OverdueEntry = [id: string, overdueMs: number];

interface OverdueRecord {
  _id: string;
  entries: OverdueEntry[];
}

/**
 * How long postponed deadlines have been overdue, so that a restart does not begin the count again. It holds spans and
 * no times of day, so a wrong clock cannot shorten a lease. Servers overwrite each other, which can only undercount.
 */
export class OverdueStore {
  readonly #collection: Collection<OverdueRecord>;
  readonly #inherited: Map<string, number>;

  static async open(database: Database): Promise<OverdueStore> {
    const collection = await database.collection<OverdueRecord>("meta", []);
    return new OverdueStore(collection, (await collection.findOne(ID))?.entries ?? []);
  }

  private constructor(collection: Collection<OverdueRecord>, entries: OverdueEntry[]) {
    this.#collection = collection;
    this.#inherited = new Map(entries);
  }

  /** What had been counted when this server started. */
  inheritedMs(id: string): number {
    return this.#inherited.get(id) ?? 0;
  }

  async save(all: OverdueEntry[]): Promise<void> {
    const entries = all.toSorted(([, one], [, other]) => other - one).slice(0, MOST_ENTRIES);
    await this.#collection.replaceOne(ID, { entries }, { upsert: true });
  }
}
