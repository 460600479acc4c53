import type { Collection } from "mongodb";
import type { DashboardSession, Key } from "../../schemas/entities/access.ts";
import { ConnectionRefused, MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import type { Operator } from "../model/operator.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";
import type { Database } from "../storage/database.ts";
import { digestOf, newId, newSecret, sameDigest } from "../storage/ids.ts";
import { lookupOne } from "../storage/queries.ts";
import type { OpenConnections } from "./open-connections.ts";

const SESSION_PREFIX = "ks";
const LOGOUT_REPLY_MS = 250;

type KeyTerms = ValidRequest<"controller", "keys/create">;

export interface KeyRecord extends KeyTerms {
  _id: string;
  secret_digest: string;
  created_at: Date;
  created_by: string;
  revoked_at?: Date;
}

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

/** A key that was made without a limit has its role's default. */
function limitsOf({ role, max_priority, queue_share }: KeyRecord): Pick<Key, "max_priority" | "queue_share"> {
  const admin = role === "admin";
  return {
    max_priority: max_priority ?? (admin ? limits.adminPriority : limits.runnerPriority),
    queue_share: queue_share ?? (admin ? limits.adminQueuePercent : limits.runnerQueuePercent),
  };
}

export function keyView(key: KeyRecord): Key {
  const { _id, name, role, pools, created_at, created_by, revoked_at } = key;
  const times = { created_at: created_at.toISOString(), revoked_at: revoked_at?.toISOString() ?? null };
  return { key_id: _id, name, role, pools: pools ?? null, ...limitsOf(key), created_by, ...times };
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
      database.collection<KeyRecord>("keys", [{ key: { name: 1 } }]),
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

  /** Stores a key. One that is already stored is left as it is, revoked or not. */
  async add({ key_id, secret }: KeyCredential, terms: KeyTerms, createdBy: string): Promise<KeyRecord> {
    const fields = { ...terms, secret_digest: digestOf(secret), created_at: new Date(), created_by: createdBy };
    const options = { upsert: true, returnDocument: "after" } as const;
    return (await this.collection.findOneAndUpdate({ _id: key_id }, { $setOnInsert: fields }, options)) as KeyRecord;
  }

  addLocalAdmin(credential: KeyCredential): Promise<KeyRecord> {
    return this.add(credential, { name: "admin", role: "admin" }, "server");
  }

  async revoke(keyId: string): Promise<KeyRecord> {
    try {
      await this.collection.updateOne(
        { _id: keyId, revoked_at: { $exists: false } },
        { $set: { revoked_at: new Date() } },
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
      if (session) {
        const expiry = setTimeout(close, session.expires_at.getTime() - Date.now()).unref();
        removals.push(connections.add(session.key_id, close), () => clearTimeout(expiry));
      }
      const key = (await this.find(session?.key_id ?? id)) ?? (await this.#adopt(id));
      const digest = (session ?? key)?.secret_digest;
      if (!key || !digest || !sameDigest(digest, digestOf(secret))) throw new ConnectionRefused("bad_credential");
      if (key.revoked_at) throw new ConnectionRefused("revoked");
      const { _id: keyId, role, pools } = key;
      const { max_priority: maxPriority, queue_share: queueShare } = limitsOf(key);
      return { operator: { keyId, role, pools, maxPriority, queueShare, credentialId: id, address }, release };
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
    if (!link || (await this.find(link.key_id))?.revoked_at) {
      throw new MusterError(
        "invalid_token",
        "This link has been used or has expired. Get another: `muster dashboard`.",
      );
    }
    const session = { key_id: newId(SESSION_PREFIX), secret: newSecret("mustersession") };
    const expires_at = new Date(Date.now() + limits.dashboardSessionMs);
    await logins.insertOne({
      _id: session.key_id,
      key_id: link.key_id,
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

  /** Stores a key that was put in the data folder while the server ran, to replace a lost one. */
  async #adopt(id: string): Promise<KeyRecord | undefined> {
    const local = await this.#parts.localAdmin();
    return local?.key_id === id ? this.addLocalAdmin(local) : undefined;
  }
}
