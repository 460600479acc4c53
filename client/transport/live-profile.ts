import type { Profile } from "../../schemas/entities/profile.ts";
import type { ResultOf } from "../../schemas/operations/index.ts";
import { ignoring, isProblem } from "../../system/bugs.ts";
import type { Connection } from "./connection.ts";
import { fingerprintOf } from "./pinning.ts";

const REPORT_MS = 3000;

type CaInfo = NonNullable<ResultOf<"controller", "server/info">["ca"]>;

/** A profile whose `ca` follows the fleet's rotations, in memory and, where `save` succeeds, where it is stored. */
export class LiveProfile implements Profile {
  readonly urls: string[];
  ca: string;
  readonly key_id: string;
  readonly secret: string;
  readonly #save: ((profile: Profile) => Promise<boolean>) | undefined;
  /** Never trusted again, though a server that lags may still offer one. */
  readonly #former = new Set<string | undefined>();
  #stored: string;
  /** The newest fingerprint for which the server has been told what is stored. */
  #reportedFor: string | undefined;
  #following: Promise<void> = Promise.resolve();

  constructor({ urls, ca, key_id, secret }: Profile, save?: (profile: Profile) => Promise<boolean>) {
    [this.urls, this.ca, this.key_id, this.secret] = [urls, ca, key_id, secret];
    this.#stored = ca;
    this.#save = save;
  }

  /** Whether the stored profile has an older CA than this one. */
  get outdated(): boolean {
    return this.#stored !== this.ca;
  }

  /** Resolves once no update is under way. */
  get settled(): Promise<void> {
    return this.#following;
  }

  /** Takes what `server/info` says of the CA. Never rejects: after a failure, the next call tries again. */
  follow(connection: Connection<"controller">, info: CaInfo | undefined): Promise<void> {
    this.#following = this.#following.then(async () => {
      if (info) await this.#update(connection, info).catch(ignoring(isProblem));
      connection.ca = this.ca;
    });
    return this.#following;
  }

  async #update(connection: Connection<"controller">, { fingerprint, rotating }: CaInfo): Promise<void> {
    if (this.#reportedFor === fingerprint || this.#former.has(fingerprint)) return;
    const own = fingerprintOf(this.ca);
    const report = async (): Promise<string> =>
      (await connection.request("ca/report", { fingerprint: fingerprintOf(this.#stored) ?? "" }, REPORT_MS))
        .certificate;
    if (own !== fingerprint) {
      const certificate = await report();
      if (fingerprintOf(certificate) !== fingerprint) return;
      this.#former.add(own);
      this.ca = certificate;
      if (await this.#save?.(this)) this.#stored = certificate;
    } else if (!rotating) return;
    await report();
    this.#reportedFor = fingerprint;
  }
}
