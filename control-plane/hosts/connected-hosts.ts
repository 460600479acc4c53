import { setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "pino";
import { ConnectionRefused } from "../../schemas/errors.ts";
import type { MqttConnection } from "../../schemas/protocol/gateway.ts";
import type { ConnectionIds } from "../../schemas/protocol/topics.ts";
import { reportBug } from "../../system/bugs.ts";
import { type HostRecord, stepHost } from "../model/host.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import { digestOf, newId, sameDigest } from "../storage/ids.ts";
import { KeyedQueue } from "../storage/keyed-queue.ts";
import {
  DUPLICATE_PROBE_MS,
  HostActor,
  type HostActorContext,
  type HostActorOptions,
  type HostMailbox,
  TICKS_PER_HEARTBEAT,
} from "./actor.ts";
import type { LastHeard } from "./last-heard.ts";

const RETRY_WRITE_MS = 1000;
const BATCH_WINDOW_MS = 25;
const CHALLENGE_POLL_MS = 100;
const PROBES_AT_ONCE = 200;

interface ConnectedHostsOptions extends HostActorOptions {
  lastHeard: LastHeard;
  handleError: ErrorHandler;
  log: Logger;
}

function admit(host: HostRecord | undefined, digest: string): asserts host is HostRecord {
  if (!host || !sameDigest(host.secret_digest, digest)) throw new ConnectionRefused("bad_credential");
  if (host.state.admission === "revoked") throw new ConnectionRefused("revoked");
}

/** The hosts that are connected to this server: one actor each. */
export class ConnectedHosts {
  readonly #options: ConnectedHostsOptions;
  readonly #context: HostActorContext;
  readonly #findHost: (id: string) => Promise<HostRecord[]>;
  readonly #actors = new Map<string, HostActor>();
  readonly #takeovers = new KeyedQueue();
  readonly #ticker: NodeJS.Timeout;
  #opening = 0;
  #batchWindow: Promise<void> | undefined;
  #stopped = false;

  constructor(options: ConnectedHostsOptions) {
    const { hosts, devices, membership, heartbeatMs } = options;
    this.#options = options;
    this.#findHost = hosts.lookupWithoutHistory("_id");
    this.#context = {
      ...options,
      findDevices: devices.lookupWithoutHistory("host_id"),
      retryDuringOutage: (write) => void this.#retryDuringOutage(write),
      onClose: (actor) => {
        if (this.#actors.get(actor.host._id) === actor) this.#actors.delete(actor.host._id);
      },
    };
    hosts.onChange((host) => this.#withActor(host._id, (actor) => actor.observe(host)));
    devices.onChange((device) => this.#withActor(device.host_id, (actor) => actor.devices.observe(device)));
    membership?.onAddresses(() => void this.#pushServerList());
    options.lastHeard.follow({ of: (hostId) => this.#actors.get(hostId)?.heardAt, oldest: () => this.#oldestHeard() });
    this.#ticker = setInterval(() => {
      for (const hostId of this.#actors.keys()) this.#withActor(hostId, (actor) => actor.tick());
    }, heartbeatMs / TICKS_PER_HEARTBEAT).unref();
  }

  actorOf(hostId: string): HostActor | undefined {
    return this.#actors.get(hostId);
  }

  /** Resolves with the host without its history, or rejects with ConnectionRefused. */
  async verify(hostId: string, secret: string): Promise<HostRecord> {
    const [host] = await this.#findHost(hostId);
    admit(host, digestOf(secret));
    return host;
  }

  /** Verifies a host and stores its new connection. The host is stored as online before it gets its CONNACK. */
  async open(
    hostId: string,
    secret: string,
    connection: MqttConnection,
    mailbox: HostMailbox,
    ids?: ConnectionIds,
  ): Promise<HostActor> {
    try {
      if (this.#opening++ > 0) await this.#waitForBatch();
      const known = await this.verify(hostId, secret);
      const actor = await this.#takeovers.run(hostId, () => this.#takeOver(known, connection, mailbox, ids));
      await actor.loadDevices().catch((error: unknown) => {
        // The broker still has to send the refusal on this connection.
        setImmediate(() => actor.close("its devices could not be read"));
        throw error;
      });
      return actor;
    } finally {
      this.#opening--;
    }
  }

  /** Hosts that connect at about the same time proceed as a batch, and share their three database round trips. */
  #waitForBatch(): Promise<void> {
    this.#batchWindow ??= sleep(BATCH_WINDOW_MS).then(() => {
      this.#batchWindow = undefined;
    });
    return this.#batchWindow;
  }

  /** Reads every connected host and its devices again, after changes may have been missed. */
  async reload(): Promise<void> {
    const actors = [...this.#actors.values()];
    // The host is refreshed last, since its change notification makes the scheduler re-evaluate its parked claims.
    await Promise.all(
      actors.map((actor) => actor.loadDevices().then(() => this.#options.hosts.refresh(actor.host._id))),
    );
  }

  /** From here on a closing connection writes nothing; `markOffline` covers them all in one go. */
  stop(): void {
    this.#stopped = true;
    clearInterval(this.#ticker);
    this.#options.lastHeard.stop();
  }

  #oldestHeard(): number | undefined {
    let oldest: number | undefined;
    for (const { host, heardAt } of this.#actors.values())
      if (host.state.presence === "online") oldest = Math.min(heardAt, oldest ?? heardAt);
    return oldest;
  }

  /** A bug may leave an actor's copies wrong, so it is closed. The host's next connection reads them afresh. */
  #withActor(hostId: string, act: (actor: HostActor) => void): void {
    const actor = this.#actors.get(hostId);
    try {
      if (actor) act(actor);
    } catch (error) {
      reportBug(error);
      actor?.close("the server hit a bug");
    }
  }

  /** Paced so that a large fleet's heartbeats cannot swamp the server. Hosts that already have the list are skipped. */
  async #pushServerList(): Promise<void> {
    for (const [index, actor] of [...this.#actors.values()].entries()) {
      actor.pushServerList();
      if (index % PROBES_AT_ONCE === PROBES_AT_ONCE - 1) await sleep(100, undefined, { ref: false });
    }
  }

  async #refuseDuplicate(known: HostRecord, connection: MqttConnection): Promise<void> {
    const { log } = this.#options;
    const current = this.#actors.get(known._id);
    if (current && !connection.closed && (await current.answersProbe())) {
      if (!current.host.conflict)
        log.warn({ host_id: known._id, address: connection.address }, "Refused a twin of a host");
      await current.recordDuplicate(connection.address);
      throw new ConnectionRefused("twin");
    }
    if (!current && (await this.#answersElsewhere(known, connection))) throw new ConnectionRefused("twin");
  }

  async #takeOver(
    known: HostRecord,
    connection: MqttConnection,
    mailbox: HostMailbox,
    ids?: ConnectionIds,
  ): Promise<HostActor> {
    const { hosts, serverId } = this.#options;
    // An agent that names its last connection has given it up. Probing it would spend seconds of the agent's leases.
    if (!ids?.replaces || ids.replaces !== known.connection_id) await this.#refuseDuplicate(known, connection);
    if (connection.closed) throw new ConnectionRefused("unavailable");
    // This always writes, so if what was read is stale by now, the revision says so and the checks run again.
    const connected = await hosts.update(
      known._id,
      (host) => {
        admit(host, known.secret_digest);
        const arrival = stepHost(host, "connect", { cause: `connected from ${connection.address}`, by: host._id });
        return {
          connection: host.connection + 1,
          connection_id: ids?.id,
          server_id: serverId,
          disconnected: undefined,
          address: connection.address,
          challenger: undefined,
          last_seen_at: new Date(),
          ...arrival,
        };
      },
      known,
    );
    const actor = new HostActor(this.#context, connected, connection, mailbox);
    this.#actors.set(known._id, actor);
    return actor;
  }

  /** Asks the server that has the host's connection to probe it, by setting `challenger` in the host's record. */
  async #answersElsewhere(known: HostRecord, connection: MqttConnection): Promise<boolean> {
    const { hosts, membership } = this.#options;
    const stillThere = (host: HostRecord): boolean =>
      host.state.presence === "online" &&
      host.connection === known.connection &&
      membership?.live(host.server_id) !== undefined;
    if (!stillThere(known)) return false;
    const challenger = { id: newId("c"), address: connection.address };
    await hosts.update(known._id, (host) => (stillThere(host) ? { challenger } : undefined));
    for (let waited = 0; waited < DUPLICATE_PROBE_MS + 1000 && !connection.closed; waited += CHALLENGE_POLL_MS) {
      await sleep(CHALLENGE_POLL_MS);
      const host = await hosts.get(known._id);
      if (!stillThere(host)) return false;
      if (!host.challenger) return true;
    }
    return false;
  }

  async #retryDuringOutage(write: () => Promise<unknown>): Promise<void> {
    while (!this.#stopped) {
      try {
        await write();
        return;
      } catch (error) {
        if (this.#stopped || this.#options.handleError(error).code !== "unavailable") return;
        await sleep(RETRY_WRITE_MS, undefined, { ref: false });
      }
    }
  }
}
