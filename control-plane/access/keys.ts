import { type Collection, MongoServerError } from "mongodb";
import type { DashboardSession } from "../../schemas/entities/access.ts";
import { ConnectionRefused, MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { at } from "../../system/async.ts";
import type { Operator } from "../model/operator.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";
import type { Database } from "../storage/database.ts";
import { digestOf, newId, newSecret, sameDigest } from "../storage/ids.ts";
import { lookupOne } from "../storage/queries.ts";
import { isLive, type KeyRecord, type KeyTerms, keyIndexes, limitsOf } from "./key-record.ts";
import type { OpenConnections } from "./open-connections.ts";

const SESSION_PREFIX = "ks";
const LOGOUT_REPLY_MS = 250;
const DUPLICATE_KEY = 11_000;

/** A login link, whose id is its code's digest, or the dashboard session that one was exchanged for. */
interface LoginRecord {
  _id: string;
  key_id: string;
  secret_digest?: string;
  expires_at: Date;
}

export interface KeyCredential {
  key_id: string;
  secret: string;
}

export function newKeyCredential(): KeyCredential {
  return { key_id: newId("k"), secret: newSecret("musterkey") };
}

interface Parts {
  keys: Collection<KeyRecord>;
  logins: Collection<LoginRecord>;
  connections: OpenConnections;
  freshness: FreshnessGate;
  /** The credential in the server's data folder, as it is now. Whoever can write there is an admin. */
  localAdmin(): Promise<KeyCredential | undefined>;
}

/** Controllers' keys, and the dashboard sessions that act as them. All are stored as digests. */
export class Keys {
  readonly collection: Collection<KeyRecord>;
  readonly find: (id: string) => Promise<KeyRecord | undefined>;
  readonly #parts: Parts;
  readonly #loggingOut = new Set<string>();
  readonly #findLogin: (id: string) => Promise<LoginRecord | undefined>;

  static async open(database: Database, parts: Omit<Parts, "keys" | "logins">): Promise<Keys> {
    const [keys, logins] = await Promise.all([
      database.collection<KeyRecord>("keys", keyIndexes),
      database.collection<LoginRecord>("logins", [{ key: { expires_at: 1 }, expireAfterSeconds: 0 }]),
    ]);
    return new Keys({ ...parts, keys, logins });
  }

  private constructor(parts: Parts) {
    this.#parts = parts;
    this.collection = parts.keys;
    this.find = lookupOne(parts.keys, "_id");
    this.#findLogin = lookupOne(parts.logins, "_id");
  }

  async add(credential: KeyCredential, terms: KeyTerms, createdBy: string): Promise<KeyRecord> {
    const key = await this.#addIfNameFree(credential, terms, createdBy);
    if (key) return key;
    throw new MusterError("conflict", `A key is already named ${terms.name}. Choose another name, or revoke that key.`);
  }

  /** Each server has an admin key, and a lost one stays valid, so later ones are numbered. */
  async addLocalAdmin(credential: KeyCredential): Promise<KeyRecord> {
    let key = await this.find(credential.key_id);
    for (let number = 1; !key; number++) {
      const name = number === 1 ? "admin" : `admin-${number}`;
      key = await this.#addIfNameFree(credential, { name, role: "admin" }, "server");
    }
    return key;
  }

  async revoke(keyId: string, revokedAt = new Date()): Promise<KeyRecord> {
    try {
      await this.collection.updateOne(
        { _id: keyId, revoked_at: { $exists: false } },
        { $set: { revoked_at: revokedAt }, $unset: { unique_name: true } },
      );
    } finally {
      // A write that failed may have been stored. If it was not, the key's holder simply connects again.
      this.#parts.connections.closeAll(keyId);
    }
    const key = await this.find(keyId);
    if (!key) throw new MusterError("not_found", `There is no key with the id ${keyId}.`);
    return key;
  }

  /**
   * Verifies a credential, or rejects with ConnectionRefused. Until `release` is called, `close` is called if the
   * credential is revoked or expires.
   */
  async authenticate(
    id: string,
    secret: string,
    address: string,
    close: () => void,
  ): Promise<{ operator: Operator; release(): void }> {
    const { connections } = this.#parts;
    // The connection is registered before the key is read, so that no revocation is missed in between.
    const removals = [connections.add(id, close)];
    const release = (): void => {
      for (const remove of removals) remove();
    };
    try {
      const session = id.startsWith(`${SESSION_PREFIX}_`) ? await this.#findLogin(id) : undefined;
      if (session && session.expires_at <= new Date()) throw new ConnectionRefused("bad_credential");
      if (session) removals.push(connections.add(session.key_id, close));
      const key = (await this.find(session?.key_id ?? id)) ?? (await this.#adopt(id));
      const digest = (session ?? key)?.secret_digest;
      if (!key || !digest || !sameDigest(digest, digestOf(secret))) throw new ConnectionRefused("bad_credential");
      if (!isLive(key)) throw new ConnectionRefused("revoked");
      for (const end of [key.expires_at, session?.expires_at])
        if (end) removals.push(at(performance.now() + end.getTime() - Date.now() + 1, close));
      const { _id: keyId, role, pools, share_logs: sharesLogs } = key;
      const { max_priority: maxPriority, queue_share: queueShare } = limitsOf(key);
      return {
        operator: { keyId, role, pools, sharesLogs, maxPriority, queueShare, credentialId: id, address },
        release,
      };
    } catch (error) {
      release();
      throw error;
    }
  }

  /** Closes the connections of any of these keys and sessions that another server has revoked or logged out. */
  async closeIfRevoked(ids: string[]): Promise<void> {
    const hasEnded = async (id: string): Promise<unknown> =>
      id.startsWith(`${SESSION_PREFIX}_`) ? !(await this.#findLogin(id)) : (await this.find(id))?.revoked_at;
    await Promise.all(ids.map(async (id) => (await hasEnded(id)) && this.#parts.connections.closeAll(id)));
  }

  async newLoginCode(keyId: string): Promise<{ code: string; expiresAt: Date }> {
    const code = newSecret("musterlogin");
    const expiresAt = new Date(Date.now() + limits.loginLinkMs);
    await this.#parts.logins.insertOne({ _id: digestOf(code), key_id: keyId, expires_at: expiresAt });
    return { code, expiresAt };
  }

  async logIn(code: string): Promise<DashboardSession> {
    const { logins } = this.#parts;
    const link = await logins.findOneAndDelete({ _id: digestOf(code), expires_at: { $gt: new Date() } });
    const key = link && (await this.find(link.key_id));
    if (!key || !isLive(key)) {
      throw new MusterError(
        "invalid_token",
        "This link has been used or has expired. Get another: `muster dashboard`.",
      );
    }
    const session = { key_id: newId(SESSION_PREFIX), secret: newSecret("mustersession") };
    const expires_at = new Date(Date.now() + limits.dashboardSessionMs);
    await logins.insertOne({
      _id: session.key_id,
      key_id: key._id,
      secret_digest: digestOf(session.secret),
      expires_at,
    });
    return { ...session, expires_at: expires_at.toISOString() };
  }

  async logOut({ credentialId, keyId }: Operator): Promise<void> {
    if (credentialId === keyId) return;
    this.#loggingOut.add(credentialId);
    try {
      await this.#parts.logins.deleteOne({ _id: credentialId });
    } finally {
      // The reply goes out first, and a server that lags holds it back.
      const close = (): unknown => this.#loggingOut.delete(credentialId) && this.closeSession(credentialId);
      void this.#parts.freshness
        .waitUntilFresh(performance.now() + LOGOUT_REPLY_MS)
        .then(() => setTimeout(close, LOGOUT_REPLY_MS).unref());
    }
  }

  /** Closes the connections of a session that has ended. One that is logging out here is left to `logOut`. */
  closeSession(id: string): void {
    if (!this.#loggingOut.has(id)) this.#parts.connections.closeAll(id);
  }

  /** A key that is already stored is left as it is. The unique index decides between servers that race for a name. */
  async #addIfNameFree(
    { key_id, secret }: KeyCredential,
    { ttl_seconds, ...terms }: KeyTerms,
    createdBy: string,
  ): Promise<KeyRecord | undefined> {
    const namesakes = this.collection.find({ name: terms.name, _id: { $ne: key_id }, revoked_at: { $exists: false } });
    for (const namesake of await namesakes.toArray()) {
      if (isLive(namesake)) return undefined;
      await this.revoke(namesake._id, namesake.expires_at);
    }
    const created_at = new Date();
    const $setOnInsert = {
      ...terms,
      ...(ttl_seconds && { expires_at: new Date(created_at.getTime() + ttl_seconds * 1000) }),
      unique_name: terms.name,
      secret_digest: digestOf(secret),
      created_at,
      created_by: createdBy,
    };
    const options = { upsert: true, returnDocument: "after" } as const;
    try {
      return (await this.collection.findOneAndUpdate({ _id: key_id }, { $setOnInsert }, options)) as KeyRecord;
    } catch (error) {
      if (error instanceof MongoServerError && error.code === DUPLICATE_KEY) return this.find(key_id);
      throw error;
    }
  }

  /** Stores a key that was put in the data folder while the server ran, to replace a lost one. */
  async #adopt(id: string): Promise<KeyRecord | undefined> {
    const local = await this.#parts.localAdmin();
    return local?.key_id === id ? this.addLocalAdmin(local) : undefined;
  }
}
