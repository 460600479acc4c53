import type { Logger } from "pino";
import type { HostState, ServerAddress } from "../../schemas/entities/fleet.ts";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import { reportBug } from "../../system/bugs.ts";
import { version } from "../../system/version.ts";
import { adoptCa } from "../identity/new-ca.ts";
import { rotateSecret } from "../identity/secrets.ts";
import type { IdentityStore } from "../identity/store.ts";
import type { ConfigStatus, DeviceReporter } from "./device-reporter.ts";
import type { ConnectedServer } from "./dialer.ts";
import { isWorthRetrying } from "./failures.ts";

/** The heartbeat interval until the server has given its own. */
const FIRST_INTERVAL_MS = 1000;
/** A connection is dead when a heartbeat has had no reply for two intervals, but never sooner than this. */
const MIN_TIMEOUT_MS = 10_000;

export interface HeartbeatOptions {
  server: ConnectedServer;
  devices: DeviceReporter;
  store: IdentityStore;
  log: Logger;
  /** Called for each heartbeat that is accepted once the devices are enrolled. */
  onSynced(state: HostState): void;
  onServers(servers: ServerAddress[]): void;
  /** The connection is unusable. The owner then calls `stop`. */
  onLost(error: unknown): void;
}

/** Keeps one connection current: enrolls devices, sends heartbeats and, when asked, replaces the host's secret or CA. */
export class HeartbeatLoop {
  readonly #options: HeartbeatOptions;
  readonly #stopListening: () => void;
  #intervalMs = FIRST_INTERVAL_MS;
  #nextBeat: NodeJS.Timeout | undefined;
  #devicesEnrolled = false;
  #described: ConfigStatus | undefined;
  #syncDue = false;
  #syncing = false;
  #rotating = false;
  #rotationFailed = false;
  #reportedCa: string | undefined;
  #adoptingCa = false;
  #adoptionFailed = false;

  constructor(options: HeartbeatOptions) {
    const { server, devices, onLost } = options;
    this.#options = options;
    void server.connection.closed.then(onLost);
    server.events.on("event", (event) => {
      if (event?.type === "probe") void this.#beat();
    });
    this.#stopListening = devices.onChange(() => void this.#sync());
    this.#scheduleBeat();
    void this.#sync();
  }

  stop(): void {
    this.#stopListening();
    clearTimeout(this.#nextBeat);
    void this.#options.server.connection.close();
  }

  /** Enrolls what has changed and reports it. Changes that come meanwhile share one more round. */
  async #sync(): Promise<void> {
    const { server, devices } = this.#options;
    this.#syncDue = true;
    if (this.#syncing) return;
    this.#syncing = true;
    try {
      while (this.#syncDue && server.connection.open) {
        this.#syncDue = false;
        await Promise.all([devices.enroll(server.connection), this.#describe()]);
        this.#devicesEnrolled = true;
        await this.#beat();
      }
    } catch (error) {
      this.#syncDue = true;
      if (!isWorthRetrying(error)) this.#options.onLost(error);
    } finally {
      this.#syncing = false;
    }
  }

  /** Sends the agent's version and its config's status, once for each change. Never rejects. */
  async #describe(): Promise<void> {
    const { server, devices, log } = this.#options;
    const status = devices.configStatus();
    if (status === this.#described) return;
    this.#described = status;
    await server.connection.request("describe", { agent_version: version, ...status }).catch((error: unknown) => {
      if (isWorthRetrying(error)) this.#described = undefined;
      else if (!(error instanceof Problem)) reportBug(error);
      else log.warn(`The server did not take this agent's version. ${messageOf(error)}`);
    });
  }

  /** Heartbeats go out on time, whatever else is waiting for a reply. Each tick also retries what has failed. */
  #scheduleBeat(): void {
    clearTimeout(this.#nextBeat);
    this.#nextBeat = setTimeout(() => {
      void this.#beat();
      void this.#describe();
      if (this.#syncDue) void this.#sync();
    }, this.#intervalMs);
  }

  /** Never rejects. */
  async #beat(): Promise<void> {
    const { server, devices, store, onSynced, onLost } = this.#options;
    if (!server.connection.open) return;
    this.#scheduleBeat();
    const enrolled = this.#devicesEnrolled;
    const timeoutMs = Math.max(MIN_TIMEOUT_MS, 2 * this.#intervalMs);
    // The request's own timeout would look like an `unavailable` reply, which shows that the connection works.
    const watchdog = setTimeout(() => {
      if (server.connection.sending) watchdog.refresh();
      else onLost(new MusterError("unavailable", `The server at ${server.url} has stopped answering.`));
    }, timeoutMs);
    try {
      const { fingerprint } = store.current.server;
      const ca = fingerprint === this.#reportedCa ? undefined : fingerprint;
      const reply = await server.connection.request("heartbeat", { devices: devices.statuses(), ca }, 2 * timeoutMs);
      this.#reportedCa = fingerprint;
      if (reply.ca) void this.#adoptCa(reply.ca);
      if (reply.heartbeat_ms !== this.#intervalMs && server.connection.open) {
        this.#intervalMs = reply.heartbeat_ms;
        this.#scheduleBeat();
      }
      if (reply.servers) this.#options.onServers(reply.servers);
      if (reply.rotate || store.current.next_secret) void this.#rotate();
      if (enrolled) onSynced(reply.state);
      server.events.emit("upgrade", reply.upgrade);
    } catch (error) {
      // Until the devices are enrolled, the ids from an earlier connection may well be unknown.
      const staleIds = !enrolled && error instanceof MusterError && error.code === "not_found";
      if (!isWorthRetrying(error) && !staleIds) onLost(asReasonToReconnect(error));
    } finally {
      clearTimeout(watchdog);
    }
  }

  /** Never rejects. The server offers the CA with each heartbeat, until one reports it. */
  async #adoptCa(ca: string): Promise<void> {
    const { server, store, log } = this.#options;
    if (this.#adoptingCa) return;
    this.#adoptingCa = true;
    try {
      if (!(await adoptCa(store, ca))) return;
      server.connection.ca = ca;
      log.info(`This host now trusts only the fleet's new CA, ${store.current.server.fingerprint}.`);
      void this.#beat();
    } catch (error) {
      if (!(error instanceof Problem)) reportBug(error);
      else if (!this.#adoptionFailed) log.warn(`The new CA is not saved yet; will try again. ${error.message}`);
      this.#adoptionFailed = true;
    } finally {
      this.#adoptingCa = false;
    }
  }

  /** After a failure, the next heartbeat's reply brings another try. */
  async #rotate(): Promise<void> {
    const { server, store, log, onLost } = this.#options;
    if (this.#rotating) return;
    this.#rotating = true;
    try {
      await rotateSecret(store, server.connection);
      this.#rotationFailed = false;
      log.info("Rotated this host's secret.");
    } catch (error) {
      if (!(error instanceof Problem)) onLost(error);
      else if (!this.#rotationFailed) log.warn(`The secret is not rotated yet; will try again. ${messageOf(error)}`);
      this.#rotationFailed = true;
    } finally {
      this.#rotating = false;
    }
  }
}

/** A new connection enrolls every device again, and its CONNACK says whether the host is still accepted. */
function asReasonToReconnect(error: unknown): unknown {
  if (!(error instanceof MusterError)) return error;
  return new MusterError("unavailable", `The server refused a heartbeat (${error.code}). ${error.message}`);
}
