import type { Collection } from "mongodb";
import pLimit from "p-limit";
import type { Logger } from "pino";
import { messageOf, Problem } from "../../schemas/errors.ts";
import type { Succession } from "../../schemas/protocol/succession.ts";
import { Authority, newAuthorityPem } from "../access/certificate-authority.ts";
import type { DataFolder } from "../data-folder.ts";
import type { Database } from "../storage/database.ts";
import { reportUnlessOutage } from "../storage/outages.ts";

export const ROTATIONS = "ca_rotations";
const RETRY_MS = 5000;
const COPY_THE_KEY = "Replace its ca-key.pem with that of a server that is up to date, or of a newer backup.";

/** The replacement of one CA. Its id is the old fingerprint, so of two servers that start it at once, one wins. */
export interface RotationRecord {
  _id: string;
  /** The new CA's fingerprint. */
  next: string;
  succession: Succession;
  /** The new CA and its key, for the other servers, encrypted under the old key. Retirement deletes it. */
  sealed?: string;
  started_at: Date;
  retired_at?: Date;
}

export function retiredCaProblem(): Problem {
  return new Problem(`The CA in this data folder has been retired, and the folder lacks the new one. ${COPY_THE_KEY}`);
}

function rotationOf(old: Authority, next: Authority): RotationRecord {
  return {
    _id: old.fingerprint,
    next: next.fingerprint,
    succession: old.vouchFor(next),
    sealed: old.seal(next),
    started_at: new Date(),
  };
}

/**
 * The CAs that this server serves under: one, or two during a rotation. Each step of a rotation is one write to the
 * database, and every server then brings its memory and its data folder into line, so any may be killed at any point.
 */
export class Authorities {
  /** Oldest first. The list is replaced whenever it differs. */
  inForce: Authority[];
  /** The one that made the newest CA. */
  rotation: RotationRecord | undefined;
  /** Every replacement so far, by which a client with no credential can get from an old CA to the newest. */
  successions: Succession[] = [];
  readonly #collection: Collection<RotationRecord>;
  readonly #folder: DataFolder;
  readonly #log: Logger;
  readonly #mutex = pLimit(1);
  readonly #followers: ((authorities: Authority[]) => Promise<void>)[] = [];
  #retry: NodeJS.Timeout | undefined;
  #stopped = false;
  #lastWarning: string | undefined;

  static async open(database: Database, folder: DataFolder, log: Logger): Promise<Authorities> {
    const authorities = new Authorities(await database.collection<RotationRecord>(ROTATIONS, []), folder, log);
    await authorities.refresh();
    return authorities;
  }

  private constructor(collection: Collection<RotationRecord>, folder: DataFolder, log: Logger) {
    this.#collection = collection;
    this.#folder = folder;
    this.#log = log;
    this.inForce = folder.authorities;
  }

  /** What new tokens and profiles carry, and what hosts are moved to. */
  get newest(): Authority {
    return this.inForce.at(-1) as Authority;
  }

  get oldest(): Authority {
    return this.inForce[0] as Authority;
  }

  get rotating(): boolean {
    return this.inForce.length > 1;
  }

  /** The fingerprints that this server would still have after a restart without its database. */
  get saved(): string[] {
    return this.#folder.authorities.map(({ fingerprint }) => fingerprint);
  }

  /** Calls `use` now, and with each later list before anything else sees it. */
  follow(use: (authorities: Authority[]) => Promise<void>): Promise<void> {
    return this.#mutex(() => {
      this.#followers.push(use);
      return use(this.inForce);
    });
  }

  /** Returns false if a rotation was under way already. */
  async rotate(): Promise<boolean> {
    if (this.rotating) return false;
    const { _id, ...record } = rotationOf(this.oldest, new Authority(await newAuthorityPem()));
    const write = this.#collection.updateOne({ _id }, { $setOnInsert: record }, { upsert: true });
    return (await write.finally(() => this.keepUp())).upsertedCount === 1;
  }

  async retire(oldFingerprint: string): Promise<void> {
    await this.#collection
      .updateOne(
        { _id: oldFingerprint, retired_at: { $exists: false } },
        { $set: { retired_at: new Date() }, $unset: { sealed: true } },
      )
      .finally(() => this.keepUp());
  }

  /** Like `refresh`, but it never rejects: after a failure it tries again until it succeeds. */
  async keepUp(): Promise<void> {
    await this.refresh().catch((error: unknown) => this.#tryAgain(error));
  }

  /** Takes up what the database says. A folder that cannot be written is tried again later. */
  refresh(): Promise<void> {
    return this.#mutex(async () => {
      const { authorities, rotation } = await this.#catchUp(this.inForce);
      if (rotation?.next !== this.rotation?.next) {
        this.successions = (await this.#collection.find().toArray()).map(({ succession }) => succession);
      }
      if (authorities !== this.inForce) for (const use of this.#followers) await use(authorities);
      [this.inForce, this.rotation] = [authorities, rotation];
      if (authorities === this.#folder.authorities) return;
      await this.#folder.saveAuthorities(authorities).catch((error: unknown) => this.#tryAgain(error));
    });
  }

  stop(): void {
    this.#stopped = true;
    clearTimeout(this.#retry);
  }

  /** Returns the same list if nothing has changed. */
  async #catchUp(authorities: Authority[]): Promise<{ authorities: Authority[]; rotation?: RotationRecord }> {
    const [old, held] = authorities as [Authority, Authority?];
    const rotation = await this.#collection.findOne({ _id: old.fingerprint });
    if (!rotation && held) {
      // The database is older than the folder. Hosts may have the new CA already, so the rotation goes on.
      const { _id, ...record } = rotationOf(old, held);
      await this.#collection.updateOne({ _id }, { $setOnInsert: record }, { upsert: true });
      return this.#catchUp(authorities);
    }
    if (!rotation) {
      return { authorities, rotation: (await this.#collection.findOne({ next: old.fingerprint })) ?? undefined };
    }
    if (held && held.fingerprint !== rotation.next) {
      throw new Problem(`This data folder and the database name different new CAs. ${COPY_THE_KEY}`);
    }
    if (!held && !rotation.sealed) throw retiredCaProblem();
    const next = held ?? old.unseal(rotation.sealed as string);
    if (rotation.retired_at) return this.#catchUp([next]);
    return { authorities: held ? authorities : [old, next], rotation };
  }

  #tryAgain(error: unknown): void {
    if (this.#stopped) return;
    if (!(error instanceof Problem)) reportUnlessOutage(error);
    else if (error.message !== this.#lastWarning) this.#log.error(`The CA is not up to date here. ${error.message}`);
    this.#lastWarning = messageOf(error);
    clearTimeout(this.#retry);
    this.#retry = setTimeout(() => void this.keepUp(), RETRY_MS).unref();
  }
}
