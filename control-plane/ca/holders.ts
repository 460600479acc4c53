import type { Collection, Document } from "mongodb";
import type { CaDependent } from "../../schemas/operations/ca.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import type { Page } from "../../schemas/operations/paging.ts";
import type { Database } from "../storage/database.ts";
import { lookupOne } from "../storage/queries.ts";
import type { RotationRecord } from "./authorities.ts";

const HOLDERS = "ca_holders";

/** The CA that a host or a key's profile was last seen to hold. Null is an agent that does not say. */
interface HolderRecord {
  _id: string;
  fingerprint: string | null;
}

type Listing = ValidRequest<"controller", "ca/list">;

function join(from: string, foreignField: string, as: string): Document {
  return { $lookup: { from, localField: "_id", foreignField, as, pipeline: [{ $project: { fingerprint: 1 } }] } };
}

/** Keys and tokens that were made since the rotation began carry the new CA. A host must say that it has it. */
function stagesFor(kind: Listing["kind"], { next, started_at, retired_at }: RotationRecord): Document[] {
  const unexpired = { expires_at: { $not: { $lte: new Date() } } };
  const earlier = { created_at: { $lt: started_at } };
  if (kind === "tokens") {
    return [{ $match: { ...unexpired, ...earlier } }, join("hosts", "tokens", "spent"), { $match: { spent: [] } }];
  }
  const lacking = [join(HOLDERS, "_id", "held"), { $match: { "held.fingerprint": { $ne: next } } }];
  if (kind === "keys") {
    const live = { ...unexpired, revoked_at: { $exists: false } };
    return [{ $match: live }, ...lacking, { $match: { $or: [earlier, { held: { $ne: [] } }] } }];
  }
  // The markers of cancelled tokens have no state.
  const admitted = { "state.admission": { $exists: true, $ne: "revoked" } };
  return [{ $match: { ...admitted, ...(retired_at && { created_at: { $lt: retired_at } }) } }, ...lacking];
}

function reasonFor(kind: Listing["kind"], { state, held }: Document): CaDependent["reason"] {
  if (kind !== "hosts") return kind === "keys" ? "old_profile" : "old_join_string";
  if (held[0]?.fingerprint === null) return "agent_too_old";
  return state.presence === "online" ? "updating" : "offline";
}

/** Who holds which CA. Nothing is stored in a fleet that has never rotated. */
export class CaHolders {
  readonly #database: Database;
  readonly #collection: Collection<HolderRecord>;
  readonly #find: (id: string) => Promise<HolderRecord | undefined>;

  static async open(database: Database): Promise<CaHolders> {
    return new CaHolders(database, await database.collection<HolderRecord>(HOLDERS, []));
  }

  private constructor(database: Database, collection: Collection<HolderRecord>) {
    this.#database = database;
    this.#collection = collection;
    this.#find = lookupOne(collection, "_id");
  }

  /** Writes nothing when nothing has changed. */
  async record(_id: string, fingerprint: string | null): Promise<void> {
    const known = await this.#find(_id);
    if (known?.fingerprint === fingerprint) return;
    if (!known && (await this.#database.insert(this.#collection, { _id, fingerprint })) === "written") return;
    await this.#database.update(this.#collection, _id, { $set: { fingerprint } });
  }

  /** Those that lack the CA which this rotation made. */
  async dependents(rotation: RotationRecord, { kind, limit, cursor }: Listing): Promise<Page<CaDependent>> {
    const found = await this.#database.longRunning
      .collection(kind)
      .aggregate([
        { $match: { _id: { $gt: cursor ?? "" } } },
        { $sort: { _id: 1 } },
        ...stagesFor(kind, rotation),
        { $limit: limit + 1 },
        { $project: { name: 1, state: 1, held: 1 } },
      ])
      .toArray();
    const items = found
      .slice(0, limit)
      .map((doc) => ({ id: doc._id, name: doc.name ?? null, reason: reasonFor(kind, doc) }));
    return { items, cursor: found.length > limit ? items.at(-1)?.id : null };
  }
}
