import { setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "pino";
import { ConnectionRefused } from "../../schemas/errors.ts";
import type { Peer } from "../../schemas/protocol/gateway.ts";
import { reportBug } from "../../system/bugs.ts";
import { type HostRecord, moveHost } from "../model/host.ts";
import type { Explain } from "../requests/failures.ts";
import type { MailboxKind } from "../requests/mailbox.ts";
import { digestOf, newId, sameDigest } from "../storage/ids.ts";
import { KeyedQueue } from "../storage/keyed-queue.ts";
import type { HostActorOptions } from "./actor.ts";
import { HostActor, type HostActorContext, TICKS_PER_HEARTBEAT, TWIN_PROBE_MS } from "./actor.ts";

const RETRY_WRITE_MS = 1000;
const WAVE_MS = 25;
const CHALLENGE_POLL_MS = 100;
const TOLD_AT_ONCE = 200;

interface ConnectedHostsOptions extends HostActorOptions {
  explain: Explain;
  log: Logger;
}

const tick = (actor: HostActor): void => actor.tick();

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
  readonly #arrivals = new KeyedQueue();
  readonly #ticker: NodeJS.Timeout;
  #opening = 0;
  #wave: Promise<void> | undefined;
  #stopped = false;

  constructor(options: ConnectedHostsOptions) {
    const { hosts, devices, roll, heartbeatMs } = options;
    this.#options = options;
    this.#findHost = hosts.lookupWithoutHistory("_id");
    this.#context = {
      ...options,
      findDevices: devices.lookupWithoutHistory("host_id"),
      persist: (write) => void this.#persist(write),
      onClose: (actor) => {
        if (this.#actors.get(actor.host._id) === actor) this.#actors.delete(actor.host._id);
      },
    };
    hosts.onChange((host) => this.#withActor(host._id, (actor) => actor.follow(host)));
    devices.onChange((device) => this.#withActor(device.host_id, (actor) => actor.devices.follow(device)));
    roll?.onAddresses(() => void this.#tellOfServers());
    this.#ticker = setInterval(() => {
      for (const hostId of this.#actors.keys()) this.#withActor(hostId, tick);
    }, heartbeatMs / TICKS_PER_HEARTBEAT).unref();
  }

  actorOf(hostId: string): HostActor | undefined {
    return this.#actors.get(hostId);
  }

  /** Resolves with the host, abridged, or rejects with ConnectionRefused. */
  async verify(hostId: string, secret: string): Promise<HostRecord> {
    const [host] = await this.#findHost(hostId);
    admit(host, digestOf(secret));
    return host;
  }

  /** Verifies a host and stores its new connection. The host is online before it hears that it is connected. */
  async open(hostId: string, secret: string, peer: Peer, mailbox: MailboxKind<HostActor>): Promise<HostActor> {
    try {
      if (this.#opening++ > 0) await this.#nextWave();
      return await this.#open(hostId, secret, peer, mailbox);
    } finally {
      this.#opening--;
    }
  }

  /** Hosts that arrive in a crowd go in together, so that they share their three trips to the database. */
  #nextWave(): Promise<void> {
    this.#wave ??= sleep(WAVE_MS).then(() => {
      this.#wave = undefined;
    });
    return this.#wave;
  }

  async #open(hostId: string, secret: string, peer: Peer, mailbox: MailboxKind<HostActor>): Promise<HostActor> {
    const known = await this.verify(hostId, secret);
    const actor = await this.#arrivals.run(hostId, () => this.#takeOver(known, peer, mailbox));
    try {
      await actor.loadDevices();
      return actor;
    } catch (error) {
      // The broker still has to send the refusal on this connection.
      setImmediate(() => actor.close("its devices could not be read"));
      throw error;
    }
  }

  /** Reads every connected host and its devices again, after changes may have been missed. */
  async reload(): Promise<void> {
    const actors = [...this.#actors.values()];
    // The host goes last, since its announcement is what makes its waiting claims look again.
    await Promise.all(
      actors.map((actor) => actor.loadDevices().then(() => this.#options.hosts.refresh(actor.host._id))),
    );
  }

  /** From here on a closing connection writes nothing; `markOffline` covers them all in one go. */
  stop(): void {
    this.#stopped = true;
    clearInterval(this.#ticker);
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

  /** At a pace that a large fleet's answers cannot swamp. Whoever has heard by its turn is left out. */
  async #tellOfServers(): Promise<void> {
    for (const [index, actor] of [...this.#actors.values()].entries()) {
      actor.tellOfServers();
      if (index % TOLD_AT_ONCE === TOLD_AT_ONCE - 1) await sleep(100, undefined, { ref: false });
    }
  }

  async #takeOver(known: HostRecord, peer: Peer, mailbox: MailboxKind<HostActor>): Promise<HostActor> {
    const { hosts, serverId, log } = this.#options;
    const current = this.#actors.get(known._id);
    if (current && !peer.closed && (await current.answersProbe())) {
      if (!current.host.conflict) log.warn({ host_id: known._id, address: peer.address }, "Refused a twin of a host");
      await current.recordTwin(peer.address);
      throw new ConnectionRefused("twin");
    }
    if (!current && (await this.#answersElsewhere(known, peer))) throw new ConnectionRefused("twin");
    if (peer.closed) throw new ConnectionRefused("unavailable");
    // This always writes, so if what was read is stale by now, the revision says so and the checks run again.
    const connected = await hosts.update(
      known._id,
      (host) => {
        admit(host, known.secret_digest);
        const arrival = moveHost(host, "connect", { cause: `connected from ${peer.address}`, by: host._id });
        return {
          connection: host.connection + 1,
          server_id: serverId,
          address: peer.address,
          challenger: undefined,
          ...arrival,
        };
      },
      known,
    );
    const actor = new HostActor(this.#context, connected, peer, mailbox);
    this.#actors.set(known._id, actor);
    return actor;
  }

  /** Asks the server that has the host's connection, by way of the host's record, whether anyone is still behind it. */
  async #answersElsewhere(known: HostRecord, peer: Peer): Promise<boolean> {
    const { hosts, roll } = this.#options;
    const stillThere = (host: HostRecord): boolean =>
      host.state.presence === "online" &&
      host.connection === known.connection &&
      roll?.live(host.server_id) !== undefined;
    if (!stillThere(known)) return false;
    const challenger = { id: newId("c"), address: peer.address };
    await hosts.update(known._id, (host) => (stillThere(host) ? { challenger } : undefined));
    for (let waited = 0; waited < TWIN_PROBE_MS + 1000 && !peer.closed; waited += CHALLENGE_POLL_MS) {
      await sleep(CHALLENGE_POLL_MS);
      const host = await hosts.get(known._id);
      if (!stillThere(host)) return false;
      if (!host.challenger) return true;
    }
    return false;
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
