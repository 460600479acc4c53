import { setTimeout as sleep } from "node:timers/promises";
import { ignoring, isAbort, isProblem, reportBug } from "../../system/bugs.ts";
import { Connection } from "./connection.ts";
import { type Endpoint, logInToAny } from "./failover.ts";
import type { ServerList } from "./server-list.ts";

const FIRST_PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 60_000;
/** An overloaded server answers now and then, so the backoff resets only after this long without a failure. */
const RESET_AFTER_MS = 60_000;
const PROBE_TIMEOUT_MS = 3000;
const TIMING = { headStartMs: 1000, timeoutMs: PROBE_TIMEOUT_MS };
/** After an outage of the whole database, the servers recover within about this long of each other. */
const RECOVERY_SPREAD_MS = 500;

type Watched = Connection<"host"> | Connection<"controller">;

/**
 * Abandons a connection whose server has stopped serving, but only once another server is known to serve. Until then
 * it tries up to `probes` logins a round, and backs off between rounds.
 */
export class FailoverMonitor {
  /** Settles after the first round that a failure started. A failure before the next round is due starts none. */
  firstProbe: Promise<unknown> = Promise.resolve();
  readonly #connection: Connection<"host">;
  readonly #servers: ServerList;
  readonly #probes: number;
  /** The round in which each address last refused a probe. Those that have waited longest are asked first. */
  readonly #refusedIn = new Map<string, number>();
  readonly #ended = new AbortController();
  #probing = false;
  #rounds = 0;
  #nextRoundAt = 0;
  #failedAt = -Infinity;

  constructor(connection: Watched, servers: ServerList, probes = 1) {
    // The one request that is made here is the same in both scopes.
    this.#connection = connection as Connection<"host">;
    this.#servers = servers;
    this.#probes = probes;
    connection.onFailure = () => void this.#probeWhileFailing().catch(reportBug);
    void connection.closed.then(() => this.#ended.abort());
  }

  async #probeWhileFailing(): Promise<void> {
    const now = performance.now();
    const healthyMs = now - this.#failedAt;
    this.#failedAt = now;
    if (this.#probing) return;
    this.#probing = true;
    if (healthyMs > RESET_AFTER_MS) {
      [this.#rounds, this.#nextRoundAt] = [0, now];
      this.#refusedIn.clear();
    }
    if (now >= this.#nextRoundAt) {
      this.firstProbe = this.#pause(FIRST_PAUSE_MS * Math.random()).then(() => this.#probeOthers());
      await this.firstProbe;
    }
    while (this.#failing) {
      await this.#pause(Math.max(0, this.#nextRoundAt - performance.now()));
      await this.#recheck();
      await this.#probeOthers();
    }
    this.#probing = false;
  }

  get #failing(): boolean {
    return this.#connection.open && this.#connection.failure !== undefined;
  }

  async #probeOthers(): Promise<void> {
    if (!this.#failing) return;
    const other = await this.#findServing().catch(ignoring(isProblem, isAbort));
    const pauseMs = Math.min(LONGEST_PAUSE_MS, FIRST_PAUSE_MS * 2 ** ++this.#rounds);
    this.#nextRoundAt = performance.now() + pauseMs * (0.5 + Math.random());
    if (!other) return;
    await this.#pause(RECOVERY_SPREAD_MS);
    await this.#recheck();
    if (!this.#failing) return;
    this.#servers.prefer(other);
    this.#connection.abandon(`The server at ${this.#connection.url} is not serving, and the one at ${other} is.`);
  }

  /** A server that is not serving refuses every connection, so the probe needs no credential. */
  async #findServing(): Promise<string | undefined> {
    const { url, failure } = this.#connection;
    // A sole server that is silent is only slow. One that refuses may share its address with others, behind a proxy.
    if (failure === "silent" && !this.#servers.several) return undefined;
    const refusedIn = (other: string): number => this.#refusedIn.get(other) ?? -1;
    const others = this.#servers.besides(url).sort((one, other) => refusedIn(one) - refusedIn(other));
    const urls = [...others, ...(failure === "refused" ? [url] : [])];
    const logIn = async (endpoint: Endpoint): Promise<string> => {
      try {
        const probe = await Connection.open({ ...endpoint, scope: "join" });
        await probe.close();
        return endpoint.url;
      } catch (error) {
        this.#refusedIn.set(endpoint.url, this.#rounds);
        throw error;
      }
    };
    const { signal } = this.#ended;
    return logInToAny(urls, new Map(), { ...TIMING, ca: this.#connection.ca, logIn, maxLogins: this.#probes, signal });
  }

  async #recheck(): Promise<void> {
    await this.#connection.request("server/info", {}, PROBE_TIMEOUT_MS).catch(ignoring(isProblem));
  }

  #pause(ms: number): Promise<void> {
    return sleep(ms, undefined, { signal: this.#ended.signal }).catch(ignoring(isAbort));
  }
}
