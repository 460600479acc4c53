import { isDeepStrictEqual } from "node:util";
import type { ServerAddress } from "../../schemas/entities/fleet.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { HostEvent } from "../../schemas/operations/host.ts";
import type { ResultOf, ValidRequest } from "../../schemas/operations/index.ts";
import type { MqttConnection, MqttSession } from "../../schemas/protocol/gateway.ts";
import { HostDevices } from "../devices/host-devices.ts";
import { sameLayers } from "../devices/label-inheritance.ts";
import type { DeviceRecord, DeviceStore } from "../model/device.ts";
import { type HostRecord, type HostStore, refuseIfRevoked, stepHost } from "../model/host.ts";
import type { HostEventType } from "../model/host-machine.ts";
import { openUpgradeRequest, upgradeAfterReport } from "../model/host-upgrade.ts";
import { type Cause, historyNote } from "../model/lifecycle.ts";
import { Mailbox, type MailboxOptions } from "../requests/mailbox.ts";
import { type Change, type Decide, withoutHistory } from "../storage/entity.ts";
import { digestOf } from "../storage/ids.ts";

/** Silence is counted in ticks, not read from a clock, so that a frozen server does not time its hosts out. */
export const TICKS_PER_HEARTBEAT = 4;
const MISSED_HEARTBEATS = 3;
export const DUPLICATE_PROBE_MS = 3000;
const CONFLICT_SHOWN_MS = 120_000;

export type HostMailbox = MailboxOptions<HostActor>;
type Heartbeat = ValidRequest<"host", "heartbeat">;
type Description = ValidRequest<"host", "describe">;
type HeartbeatResult = ResultOf<"host", "heartbeat">;

/** What hosts need to know about the servers that share the database. cluster/membership.ts implements it. */
export interface MembershipView {
  readonly addresses: ServerAddress[];
  readonly current: boolean;
  live(serverId: string | undefined): ServerAddress | undefined;
  onAddresses(listener: () => void): void;
}

export interface HostActorOptions {
  hosts: HostStore;
  devices: DeviceStore;
  serverId: string;
  /** Undefined on a standalone MongoDB. */
  membership: MembershipView | undefined;
  heartbeatMs: number;
}

/** What the actors of all connected hosts share. */
export interface HostActorContext extends HostActorOptions {
  findDevices(hostId: string): Promise<DeviceRecord[]>;
  /** Runs a write that no caller waits for, again and again while the database is out of reach. */
  retryDuringOutage(write: () => Promise<unknown>): void;
  onClose(actor: HostActor): void;
}

/** One connection of one host. All that it reads and writes is that host's, so no request can name another. */
export class HostActor implements MqttSession {
  /** The latest stored version, without its history. */
  host: HostRecord;
  /** The value of `host.connection` that this actor was opened with. */
  readonly connectionNumber: number;
  readonly devices: HostDevices;
  /** When its last request arrived, on the wall clock. */
  heardAt = Date.now();
  readonly #context: HostActorContext;
  readonly #connection: MqttConnection;
  readonly #mailbox: Mailbox<HostActor>;
  #silentTicks = 0;
  #ticksSinceDuplicate = 0;
  #closed = false;
  #serversSent: ServerAddress[] | undefined;
  #probe: Promise<boolean> | undefined;
  #onProbeAnswer: ((alive: boolean) => void) | undefined;

  constructor(context: HostActorContext, host: HostRecord, connection: MqttConnection, mailbox: HostMailbox) {
    this.#context = context;
    this.#connection = connection;
    this.host = withoutHistory(host);
    this.connectionNumber = host.connection;
    this.devices = new HostDevices(context, this);
    this.#mailbox = new Mailbox<HostActor>(mailbox, connection, this);
  }

  get closed(): boolean {
    return this.#closed;
  }

  receive(operation: string, payload: Buffer): void {
    this.heardAt = Date.now();
    this.#onProbeAnswer?.(true);
    // A heartbeat that has to be turned away is still a sign of life.
    if (operation === "heartbeat" && this.#context.membership?.current === false) {
      if (!this.#silent) this.#silentTicks = 0;
      this.#serversSent = undefined;
    }
    this.#mailbox.receive(operation, payload);
  }

  finish(): Promise<void> {
    return this.#mailbox.finish();
  }

  /** Answers without a promise or a write when nothing has changed. */
  heartbeat({ devices }: Heartbeat): HeartbeatResult | Promise<HeartbeatResult> {
    const wasSilent = this.#silent || this.host.state.presence === "offline";
    this.#silentTicks = 0;
    const reported = this.devices.report(devices, wasSilent);
    if (!reported && !wasSilent) return this.#heartbeatResult();
    const returned = wasSilent && this.#step("heartbeat", { cause: "heartbeats resumed", by: this.host._id });
    return Promise.all([reported, returned]).then(() => this.#heartbeatResult());
  }

  async rotate(secret: string): Promise<void> {
    const digest = digestOf(secret);
    const replaceSecret = (host: HostRecord): Change<HostRecord> | undefined => {
      refuseIfRevoked(host);
      if (host.connection !== this.connectionNumber)
        throw new MusterError("conflict", "A newer connection has taken over.");
      if (host.secret_digest === digest) return undefined;
      const entry = historyNote(host.state.admission, "rotate", { cause: "replaced its secret", by: host._id });
      return { secret_digest: digest, rotation_requested: undefined, history: [entry] };
    };
    await this.#context.hosts.update(this.host._id, replaceSecret, this.host);
  }

  /** Writes nothing when nothing has changed. */
  async describe({ agent_version, config_digest, config_error, problems, upgrade }: Description): Promise<void> {
    const reported = { agent_version, config_digest, config_error, problems: problems?.length ? problems : undefined };
    await this.#updateOwn((host) => {
      const fields = { ...reported, upgrade: upgradeAfterReport(host, agent_version, upgrade) };
      const keys = Object.keys(fields) as (keyof typeof fields)[];
      return keys.every((key) => isDeepStrictEqual(host[key], fields[key])) ? undefined : fields;
    });
  }

  async loadDevices(): Promise<void> {
    for (const device of await this.#context.findDevices(this.host._id)) this.devices.observe(device);
  }

  /** Takes a newer stored version, whoever wrote it. */
  observe(host: HostRecord): void {
    const before = this.host;
    if (host.revision <= before.revision) return;
    this.host = withoutHistory(host);
    if (this.#closed) return;
    if (host.state.admission === "revoked") this.close("the host was revoked");
    else if (host.connection !== this.connectionNumber) this.close("a newer connection took over");
    else this.#react(host, before);
  }

  #react(host: HostRecord, before: HostRecord): void {
    const { retryDuringOutage, membership } = this.#context;
    const { challenger } = host;
    const replyChanged =
      host.state.admission !== before.state.admission ||
      (host.rotation_requested && !before.rotation_requested) ||
      host.upgrade?.request?.id !== before.upgrade?.request?.id;
    // Other servers mark a server's hosts offline when they evict it. A heartbeat brings the host back online.
    const markedOffline = host.state.presence === "offline" && before.state.presence === "online" && !this.#silent;
    if (replyChanged || markedOffline) this.send({ type: "probe" });
    if (challenger && challenger.id !== before.challenger?.id) {
      retryDuringOutage(async () => (await this.answersProbe()) && this.recordDuplicate(challenger.address));
    }
    if (membership && !sameLayers(host, before)) retryDuringOutage(() => this.devices.inheritAgain());
  }

  /** Asks for a heartbeat, whose reply lists the servers, before the only server that the host knows is gone. */
  pushServerList(): void {
    if (this.#serversSent && this.#serversSent !== this.#context.membership?.addresses) this.send({ type: "probe" });
  }

  tick(): void {
    const wasSilent = this.#silent;
    this.#silentTicks++;
    if (this.#silent && !wasSilent) {
      this.#goOffline("silence", `missed ${MISSED_HEARTBEATS} heartbeats`, () => this.#silent);
    }
    if (
      this.host.conflict &&
      ++this.#ticksSinceDuplicate * this.#context.heartbeatMs > CONFLICT_SHOWN_MS * TICKS_PER_HEARTBEAT
    ) {
      this.#ticksSinceDuplicate = 0;
      this.#context.retryDuringOutage(() => this.#updateOwn(() => ({ conflict: undefined })));
    }
  }

  /** Whether the agent on this connection still responds. A second machine with the same identity awaits the answer. */
  answersProbe(): Promise<boolean> {
    this.#probe ??= new Promise<boolean>((resolve) => {
      // The extra turn lets a busy server read an answer that has already arrived.
      const deadline = setTimeout(() => setImmediate(resolve, false), DUPLICATE_PROBE_MS);
      this.#onProbeAnswer = (answered) => {
        clearTimeout(deadline);
        resolve(answered);
      };
      this.send({ type: "probe" });
    }).finally(() => {
      this.#probe = undefined;
      this.#onProbeAnswer = undefined;
    });
    return this.#probe;
  }

  /** Records a duplicate host once, however often it retries. The conflict shows until it has stopped a while. */
  async recordDuplicate(address: string): Promise<void> {
    this.#ticksSinceDuplicate = 0;
    const cause = { cause: `refused a second machine at ${address} with this host's identity`, by: "server" };
    await this.#updateOwn(({ conflict, challenger, state }) => {
      if (conflict) return challenger ? { challenger: undefined } : undefined;
      const history = [historyNote(state.admission, "conflict", cause)];
      return { conflict: { address, at: new Date() }, challenger: undefined, history };
    });
  }

  send(event: HostEvent): void {
    this.#connection.send(`${this.#connection.scope}event`, JSON.stringify(event));
  }

  close(reason: string): void {
    if (this.#closed) return;
    this.#closed = true;
    this.#connection.close(reason);
    this.#onProbeAnswer?.(false);
    this.#goOffline("disconnect", reason, () => true);
    this.#context.onClose(this);
  }

  get #silent(): boolean {
    return this.#silentTicks > MISSED_HEARTBEATS * TICKS_PER_HEARTBEAT;
  }

  #heartbeatResult(): HeartbeatResult {
    const { state, rotation_requested, upgrade } = this.host;
    const request = openUpgradeRequest(upgrade);
    const addresses = this.#context.membership?.addresses;
    const servers = addresses === this.#serversSent ? undefined : addresses;
    this.#serversSent = addresses;
    return {
      heartbeat_ms: this.#context.heartbeatMs,
      state: state.admission,
      rotate: rotation_requested,
      servers,
      upgrade: request,
    };
  }

  #goOffline(type: HostEventType, cause: string, stillTrue: () => boolean): void {
    let tried = false;
    this.#context.retryDuringOutage(async () => {
      // A closed actor gets no more change notifications, so after a failed write it must read what was stored.
      if (tried)
        await Promise.all([
          this.#context.hosts.get(this.host._id).then((host) => this.observe(host)),
          this.loadDevices(),
        ]);
      tried = true;
      if (!stillTrue()) return;
      await Promise.all([this.#step(type, { cause, by: "server" }), this.devices.loseAll(`host offline: ${cause}`)]);
    });
  }

  #step(type: HostEventType, cause: Cause): Promise<HostRecord> {
    return this.#updateOwn((host) => {
      const step = stepHost(host, type, cause);
      return step && { last_seen_at: new Date(this.heardAt), disconnected: this.#closed || undefined, ...step };
    });
  }

  /** Changes the host only while this is its newest connection. */
  #updateOwn(decide: Decide<HostRecord>): Promise<HostRecord> {
    const decideIfCurrent = (host: HostRecord): Change<HostRecord> | undefined =>
      host.connection === this.connectionNumber ? decide(host) : undefined;
    return this.#context.hosts.update(this.host._id, decideIfCurrent, this.host);
  }
}
