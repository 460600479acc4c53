import { setTimeout as sleep } from "node:timers/promises";
import type { TLSSocket } from "node:tls";
import { ignoring, isAbort, isProblem, reportBug } from "../../system/bugs.ts";
import { Connection } from "./connection.ts";
import { logInToAny } from "./failover.ts";
import type { ServerList } from "./server-list.ts";

const FIRST_PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 60_000;
/** An overloaded server answers now and then, so only this long without trouble makes the looks frequent again. */
const CALM_MS = 60_000;
const PATIENCE_MS = 3000;
const TIMING = { headStartMs: 1000, timeoutMs: PATIENCE_MS };
/** When the whole database returns, its servers notice at about this distance from each other. */
const RECOVERY_SPREAD_MS = 500;

type Watched = Connection<"host"> | Connection<"controller">;

/**
 * Gives up a connection whose server has stopped serving, but only once another server is known to serve. While none
 * does, it costs them `probes` handshakes a round, and the rounds grow rare.
 */
export class FailoverMonitor {
  /** Settles once the look that the trouble set off is over. Trouble that returns before one is due sets off none. */
  firstLook: Promise<unknown> = Promise.resolve();
  readonly #connection: Connection<"host">;
  readonly #servers: ServerList;
  readonly #ca: string;
  readonly #probes: number;
  /** The round in which each address last refused a probe. Those that have waited longest are asked first. */
  readonly #refusedIn = new Map<string, number>();
  readonly #ended = new AbortController();
  #looking = false;
  #rounds = 0;
  #nextLookAt = 0;
  #troubleSeenAt = -Infinity;

  constructor(connection: Watched, servers: ServerList, ca: string, probes = 1) {
    // The one request that is made here is the same in both scopes.
    this.#connection = connection as Connection<"host">;
    this.#servers = servers;
    this.#ca = ca;
    this.#probes = probes;
    connection.onTrouble = () => void this.#keepLooking().catch(reportBug);
    void connection.closed.then(() => this.#ended.abort());
  }

  async #keepLooking(): Promise<void> {
    const now = performance.now();
    const calmMs = now - this.#troubleSeenAt;
    this.#troubleSeenAt = now;
    if (this.#looking) return;
    this.#looking = true;
    if (calmMs > CALM_MS) {
      [this.#rounds, this.#nextLookAt] = [0, now];
      this.#refusedIn.clear();
    }
    if (now >= this.#nextLookAt) {
      this.firstLook = this.#pause(FIRST_PAUSE_MS * Math.random()).then(() => this.#look());
      await this.firstLook;
    }
    while (this.#troubled) {
      await this.#pause(Math.max(0, this.#nextLookAt - performance.now()));
      await this.#ask();
      await this.#look();
    }
    this.#looking = false;
  }

  get #troubled(): boolean {
    return this.#connection.open && this.#connection.trouble !== undefined;
  }

  async #look(): Promise<void> {
    if (!this.#troubled) return;
    const other = await this.#findServing().catch(ignoring(isProblem, isAbort));
    const pauseMs = Math.min(LONGEST_PAUSE_MS, FIRST_PAUSE_MS * 2 ** ++this.#rounds);
    this.#nextLookAt = performance.now() + pauseMs * (0.5 + Math.random());
    if (!other) return;
    await this.#pause(RECOVERY_SPREAD_MS);
    await this.#ask();
    if (!this.#troubled) return;
    this.#servers.prefer(other);
    this.#connection.abandon(`The server at ${this.#connection.url} is not serving, and the one at ${other} is.`);
  }

  /** A server that is not serving refuses every connection, so one without a credential is test enough. */
  async #findServing(): Promise<string | undefined> {
    const { url, trouble } = this.#connection;
    // A sole server that is silent is only slow. One that refuses may share its address with others, behind a proxy.
    if (trouble === "silent" && !this.#servers.several) return undefined;
    const refusedIn = (other: string): number => this.#refusedIn.get(other) ?? -1;
    const others = this.#servers.besides(url).sort((one, other) => refusedIn(one) - refusedIn(other));
    const urls = [...others, ...(trouble === "refused" ? [url] : [])];
    const { signal } = this.#ended;
    const ca = this.#ca;
    const logIn = async (url: string, socket: TLSSocket): Promise<string> => {
      try {
        const probe = await Connection.open({ url, socket, ca, scope: "join", connectTimeoutMs: PATIENCE_MS, signal });
        await probe.close();
        return url;
      } catch (error) {
        this.#refusedIn.set(url, this.#rounds);
        throw error;
      }
    };
    return logInToAny(urls, new Map(), { ...TIMING, ca, logIn, maxLogins: this.#probes, signal });
  }

  async #ask(): Promise<void> {
    await this.#connection.request("server/info", {}, PATIENCE_MS).catch(ignoring(isProblem));
  }

  #pause(ms: number): Promise<void> {
    return sleep(ms, undefined, { signal: this.#ended.signal }).catch(ignoring(isAbort));
  }
}
