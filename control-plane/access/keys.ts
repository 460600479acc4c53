import type { Collection } from "mongodb";
import { ConnectionRefused } from "../../schemas/errors.ts";
import type { Database } from "../storage/database.ts";
import { digestOf, newId, newSecret, sameDigest } from "../storage/ids.ts";
import { lookupOne } from "../storage/queries.ts";

interface KeyRecord {
  _id: string;
  role: "admin";
  secret_digest: string;
  created_at: Date;
}

/** A controller whose key has been verified. */
export interface Operator {
  keyId: string;
}

export interface KeyCredential {
  key_id: string;
  secret: string;
}

export function newKeyCredential(): KeyCredential {
  return { key_id: newId("k"), secret: newSecret("musterkey") };
}

/** Controllers' keys, stored as digests. */
export class Keys {
  readonly #collection: Collection<KeyRecord>;
  readonly #find: (id: string) => Promise<KeyRecord | undefined>;

  static async open(database: Database): Promise<Keys> {
    return new Keys(await database.collection<KeyRecord>("keys", []));
  }

  private constructor(collection: Collection<KeyRecord>) {
    this.#collection = collection;
    this.#find = lookupOne(collection, "_id");
  }

  /** Stores the first admin's key. A key that is already stored is left as it is. */
  async ensureAdmin({ key_id, secret }: KeyCredential): Promise<void> {
    await this.#collection.updateOne(
      { _id: key_id },
      { $setOnInsert: { role: "admin", secret_digest: digestOf(secret), created_at: new Date() } },
      { upsert: true },
    );
  }

  async verify(keyId: string, secret: string): Promise<Operator> {
    const key = await this.#find(keyId);
    if (!key || !sameDigest(key.secret_digest, digestOf(secret))) throw new ConnectionRefused("bad_credential");
    return { keyId };
  }
}
