import { setTimeout as sleep } from "node:timers/promises";
import type { Document } from "mongodb";
import type { Logger } from "pino";
import { ConnectionRefused } from "../../schemas/errors.ts";
import type { Peer } from "../../schemas/gateway.ts";
import { deviceLifecycle } from "../devices/machine.ts";
import type { DeviceStore } from "../devices/record.ts";
import type { Step } from "../lifecycle.ts";
import type { Explain } from "../requests/failures.ts";
import type { MailboxKind } from "../requests/mailbox.ts";
import { digestOf, sameDigest } from "../storage/ids.ts";
import { KeyedQueue } from "../storage/keyed-queue.ts";
import { lookupAll } from "../storage/queries.ts";
import { HostActor, type HostActorContext, TICKS_PER_HEARTBEAT } from "./actor.ts";
import { hostLifecycle } from "./machine.ts";
import { type HostRecord, type HostStore, moveHost } from "./record.ts";

const RETRY_WRITE_MS = 1000;

export interface ConnectedHostsOptions {
  hosts: HostStore;
  devices: DeviceStore;
  serverId: string;
  heartbeatMs: number;
  explain: Explain;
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
  readonly #actors = new Map<string, HostActor>();
  readonly #arrivals = new KeyedQueue();
  readonly #ticker: NodeJS.Timeout;
  #stopped = false;

  constructor(options: ConnectedHostsOptions) {
    const { hosts, devices, serverId, heartbeatMs } = options;
    this.#options = options;
    this.#context = {
      hosts,
      devices,
      findDevices: lookupAll(devices.collection, "host_id"),
      serverId,
      heartbeatMs,
      persist: (write) => void this.#persist(write),
      onClose: (actor) => {
        if (this.#actors.get(actor.host._id) === actor) this.#actors.delete(actor.host._id);
      },
    };
    hosts.onChange((host) => this.#actors.get(host._id)?.follow(host));
    devices.onChange((device) => this.#actors.get(device.host_id)?.devices.follow(device));
    this.#ticker = setInterval(() => {
      for (const actor of this.#actors.values()) actor.tick();
    }, heartbeatMs / TICKS_PER_HEARTBEAT).unref();
  }

  actorOf(hostId: string): HostActor | undefined {
    return this.#actors.get(hostId);
  }

  /** Rejects with ConnectionRefused. */
  async verify(hostId: string, secret: string): Promise<HostRecord> {
    const host = await this.#options.hosts.find(hostId);
    admit(host, digestOf(secret));
    return host;
  }

  /** Verifies a host and stores its new connection. The host is online before it hears that it is connected. */
  async open(hostId: string, secret: string, peer: Peer, mailbox: MailboxKind<HostActor>): Promise<HostActor> {
    const known = await this.verify(hostId, secret);
    const actor = await this.#arrivals.run(hostId, () => this.#takeOver(known, peer, mailbox));
    try {
      await actor.loadDevices();
      return actor;
    } catch (error) {
      // The broker still has to send the refusal on this connection.
      setImmediate(() => actor.close("the database was out of reach"));
      throw error;
    }
  }

  /** Marks as offline whatever was last online through this server: at its start, in case it crashed, and at its end. */
  async markAllOffline(cause: string): Promise<void> {
    const { hosts, devices, serverId } = this.#options;
    const why = { cause, by: "server" };
    const filter = { server_id: serverId, "state.presence": "online" };
    // Presence does not depend on admission, so one step of each machine holds for all.
    const fieldsOf = (step: Step<{ presence: string }> | undefined): Document => ({
      "state.presence": step?.state.presence,
      history: step?.history,
    });
    const hostStep = hostLifecycle.step({ admission: "active", presence: "online" }, { type: "disconnect" }, why);
    const deviceStep = deviceLifecycle.step({ admission: "enrolled", presence: "online" }, { type: "lose_host" }, why);
    await Promise.all([
      hosts.updateAll(filter, { ...fieldsOf(hostStep), last_seen_at: new Date() }),
      devices.updateAll(filter, { ...fieldsOf(deviceStep), fault: undefined }),
    ]);
  }

  /** From here on a closing connection writes nothing; `markAllOffline` covers them all in one go. */
  stop(): void {
    this.#stopped = true;
    clearInterval(this.#ticker);
  }

  async #takeOver(known: HostRecord, peer: Peer, mailbox: MailboxKind<HostActor>): Promise<HostActor> {
    const { hosts, serverId, log } = this.#options;
    const current = this.#actors.get(known._id);
    if (current && !peer.closed && (await current.answersProbe())) {
      if (!current.host.conflict) log.warn({ host_id: known._id, address: peer.address }, "Refused a twin of a host");
      await current.recordTwin(peer.address);
      throw new ConnectionRefused("twin");
    }
    if (peer.closed) throw new ConnectionRefused("unavailable");
    // This always writes, so if what was read is stale by now, the revision says so and the checks run again.
    const connected = await hosts.update(
      known._id,
      (host) => {
        admit(host, known.secret_digest);
        const arrival = moveHost(host, "connect", { cause: `connected from ${peer.address}`, by: host._id });
        return { ...arrival, connection: host.connection + 1, server_id: serverId, address: peer.address };
      },
      known,
    );
    const actor = new HostActor(this.#context, connected, peer, mailbox);
    this.#actors.set(known._id, actor);
    return actor;
  }

  async #persist(write: () => Promise<unknown>): Promise<void> {
    while (!this.#stopped) {
      try {
        await write();
        return;
      } catch (error) {
        if (this.#stopped || this.#options.explain(error).code !== "unavailable") return;
        await sleep(RETRY_WRITE_MS, undefined, { ref: false });
      }
    }
  }
}
