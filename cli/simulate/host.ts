import { setTimeout as sleep } from "node:timers/promises";
import type { LimitFunction } from "p-limit";
import { backoffMs } from "../../client/transport/backoff.ts";
import { Connection } from "../../client/transport/connection.ts";
import type { Assignment } from "../../schemas/entities/task.ts";
import { isRetryable, MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { HostEvent } from "../../schemas/operations/host.ts";
import { isAbortOf, isProblem, reportUnless } from "../../system/bugs.ts";
import type { DeviceCondition, PlannedHost } from "./fleet-plan.ts";

const STATUSES = {
  working: { status: "ready" },
  quarantined: { status: "ready" },
  unplugged: { status: "absent" },
  faulty: { status: "fault", fault: "Simulated: the port does not open." },
} as const satisfies Record<DeviceCondition, object>;

/** Shorter than the shortest lease, so one renewal is enough. */
const TEST_MS = 300;

export interface Simulation {
  url: string;
  ca: string;
  /** Bounds how many hosts connect at once, at the start and after an outage. */
  connectLimit: LimitFunction;
  signal: AbortSignal;
}

async function runTask(
  connection: Connection<"host">,
  { task_id, lease_id, params }: Assignment,
  deviceName?: string,
): Promise<void> {
  const lease = { task_id, lease_id };
  await connection.request("renew", lease);
  await sleep(TEST_MS);
  const passed = params.fail === undefined;
  const data = Buffer.from(`Simulated test on ${deviceName}: ${passed ? "PASS" : "FAIL"}\n`).toString("base64");
  await connection.request("log", { ...lease, offset: 0, parts: [{ stream: "stdout", data }] });
  await connection.request("result", { ...lease, outcome: passed ? "succeeded" : "failed", exit_code: passed ? 0 : 1 });
}

/** A host that speaks the real protocol on a real connection, with no disk and no hardware behind it. */
export class SimulatedHost {
  readonly #simulation: Simulation;
  readonly #plan: PlannedHost;
  readonly #hostId: string;
  #deviceIds: string[] = [];
  #connection: Connection<"host"> | undefined;
  #nextBeat: NodeJS.Timeout | undefined;

  constructor(simulation: Simulation, plan: PlannedHost, hostId: string) {
    this.#simulation = simulation;
    this.#plan = plan;
    this.#hostId = hostId;
  }

  /** Connects, and takes on its planned condition. It reconnects after each outage, until revoked or stopped. */
  async start(): Promise<void> {
    const connection = await this.#simulation.connectLimit(() => this.#connect());
    const quarantined = this.#deviceIds.filter((_, index) => this.#plan.devices[index]?.condition === "quarantined");
    const failure = { healthy: false, message: "Simulated: the health check failed." };
    await Promise.all(quarantined.map((device_id) => connection.request("devices/health", { device_id, ...failure })));
    if (this.#plan.condition === "offline") await connection.close();
    else void this.#stayOnline();
  }

  async stop(): Promise<void> {
    await this.#connection?.close();
  }

  async #connect(): Promise<Connection<"host">> {
    const { url, ca, signal } = this.#simulation;
    signal.throwIfAborted();
    const connection = await Connection.open({
      url,
      ca,
      scope: "host",
      credential: { id: this.#hostId, secret: this.#plan.registration.secret },
      keepaliveSeconds: 0,
      onMessage: (_topic, event) => (event as HostEvent).type === "probe" && this.#beatAfter(0),
      signal,
    });
    this.#connection = connection;
    try {
      const enrolled = this.#plan.devices.map(({ description }) => connection.request("devices/enroll", description));
      this.#deviceIds = (await Promise.all(enrolled)).map(({ device_id }) => device_id);
      await this.#beat();
      signal.throwIfAborted();
    } catch (error) {
      await connection.close();
      throw error;
    }
    for (const index of this.#deviceIds.keys()) void this.#claimTasks(connection, index);
    return connection;
  }

  async #stayOnline(): Promise<void> {
    const { signal, connectLimit } = this.#simulation;
    for (let failures = 0; !signal.aborted; failures++) {
      await this.#connection?.closed;
      await sleep(backoffMs(failures), undefined, { ref: false });
      try {
        await connectLimit(() => this.#connect());
        failures = 0;
      } catch (error) {
        if (!isRetryable(error)) return reportUnless(error, isProblem, isAbortOf(signal));
      }
    }
  }

  async #beat(): Promise<void> {
    const devices = this.#plan.devices.map(({ condition }, index) => ({
      device_id: this.#deviceIds[index] as string,
      ...STATUSES[condition],
    }));
    this.#beatAfter((await (this.#connection as Connection<"host">).request("heartbeat", { devices })).heartbeat_ms);
  }

  #beatAfter(ms: number): void {
    const connection = this.#connection;
    clearTimeout(this.#nextBeat);
    const disconnect = (error: unknown): unknown => {
      reportUnless(error, isProblem);
      return connection?.close();
    };
    this.#nextBeat = setTimeout(() => connection?.open && this.#beat().catch(disconnect), ms).unref();
  }

  async #claimTasks(connection: Connection<"host">, index: number): Promise<void> {
    const claim = { device_id: this.#deviceIds[index] as string, wait_ms: limits.longestWaitMs };
    for (let failures = 0; connection.open; ) {
      try {
        const { assignment } = await connection.request("claim", claim, 2 * claim.wait_ms);
        if (assignment) await runTask(connection, assignment, this.#plan.devices[index]?.description.name);
        failures = 0;
      } catch (error) {
        if (!(error instanceof MusterError)) throw error;
        if (connection.open) await sleep(backoffMs(failures++), undefined, { ref: false });
      }
    }
  }
}
