import { createSecureContext, type SecureContext, type SecureContextOptions } from "node:tls";
import pLimit from "p-limit";
import { caProtocol } from "../../schemas/protocol/tls.ts";
import { notifyAll, reportBug } from "../../system/bugs.ts";
import type { Authority } from "../access/certificate-authority.ts";

/**
 * This server's certificate from each CA in force. A client names the CA that it trusts by ALPN, so no client ever has
 * to trust two. One that names none is an older agent or an outside client, and gets the oldest.
 */
export class ServerCertificates {
  /** From the oldest CA. */
  tls: SecureContextOptions = {};
  renewAt = new Date(0);
  readonly #names: string[];
  readonly #mutex = pLimit(1);
  readonly #listeners: ((tls: SecureContextOptions) => void)[] = [];
  #authorities: Authority[] = [];
  #newest: { protocol: string; context: SecureContext } | undefined;

  constructor(names: string[]) {
    this.#names = names;
  }

  /** What to show in place of `tls` to a client that offers these ALPN names, if anything. */
  readonly contextFor = (protocols: string[]): SecureContext | undefined =>
    this.#newest && protocols.includes(this.#newest.protocol) ? this.#newest.context : undefined;

  onChange(listener: (tls: SecureContextOptions) => void): void {
    this.#listeners.push(listener);
  }

  issue(authorities: Authority[]): Promise<void> {
    this.#authorities = authorities;
    return this.#mutex(async () => {
      const oldest = await (authorities[0] as Authority).issue(this.#names);
      // It stays after retirement, for the connections that were accepted with the old CA's certificate as the default.
      if (authorities.length > 1 || this.#newest) {
        const newest = authorities.at(-1) as Authority;
        const context = createSecureContext((await newest.issue(this.#names)).tls);
        this.#newest = { protocol: caProtocol(newest.fingerprint), context };
      }
      ({ tls: this.tls, renewAt: this.renewAt } = oldest);
      notifyAll(this.#listeners, this.tls);
    });
  }

  /** Issues new ones whenever they are due, also after the clock jumps ahead. Returns a function that stops it. */
  keepRenewing(checkEveryMs = 10_000): () => void {
    const timer = setInterval(() => {
      if (new Date() >= this.renewAt) void this.issue(this.#authorities).catch(reportBug);
    }, checkEveryMs).unref();
    return () => clearInterval(timer);
  }
}
