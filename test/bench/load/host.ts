import { randomBytes } from "node:crypto";
import { DEVICES_PER_HOST } from "../sizes.ts";
import { Caller } from "./caller.ts";
import type { Login } from "./wire.ts";

/** Devices are spread over this many values of the label `board`. */
export const BOARDS = 10;
export const ACTION = "noop";

const hex = (bytes: number): string => randomBytes(bytes).toString("hex");

/** One simulated host. Muster gives it its ids; for another broker it borrows those of a host of Muster's. */
export class Host {
  readonly index: number;
  readonly secret = hex(22);
  id = "";
  deviceIds: string[] = [];
  caller: Caller;

  constructor(index: number) {
    this.index = index;
  }

  get login(): Login {
    return { clientId: this.id, username: this.id, password: this.secret };
  }

  async enroll(port: number, token: string): Promise<void> {
    const caller = await Caller.open(port, "join", { clientId: `join-${hex(12)}` });
    const name = `host-${this.index}`;
    const fields = { token, instance_id: hex(16), secret: this.secret, name, hostname: name, labels: { site: "lab" } };
    this.id = (await caller.request("enroll", fields)).host_id;
    caller.wire.close();
  }

  async connect(port: number): Promise<void> {
    this.caller = await Caller.open(port, "host", this.login);
  }

  describeDevice(slot: number) {
    const serial = `SN${this.index}-${slot}`;
    return {
      local_ref: `usb:0403:6001:${serial}`,
      name: `board-${slot}`,
      driver: { type: "serial", metadata: { vendor_id: "0403", product_id: "6001", serial } },
      labels: { board: `b${(this.index * DEVICES_PER_HOST + slot) % BOARDS}` },
      actions: [ACTION, "reserve"],
    };
  }

  async enrollDevice(slot: number): Promise<void> {
    this.deviceIds[slot] = (await this.caller.request("devices/enroll", this.describeDevice(slot))).device_id;
  }

  /** As an agent sends it: with a new request id, and waiting for the answer. */
  heartbeat(status = "ready", caller = this.caller): Promise<unknown> {
    return caller.request("heartbeat", { devices: this.deviceIds.map((device_id) => ({ device_id, status })) });
  }
}

/**
 * Sends rounds of one heartbeat a host. A round ends when all are answered, so a broker never gets to read several of a
 * host's heartbeats at once. `callers` are the hosts' connections to another broker than Muster.
 */
export async function sendHeartbeats(hosts: Host[], rounds: number, callers?: Caller[]): Promise<void> {
  for (let round = 0; round < rounds; round++) {
    await Promise.all(hosts.map((host, index) => host.heartbeat("ready", callers?.[index])));
  }
}

/** How many rounds make up so many heartbeats, and how many go before them to warm up. */
export function planRounds(heartbeats: number, hosts: number) {
  const rounds = Math.ceil(heartbeats / hosts);
  return { rounds, warmUp: Math.ceil(rounds / 5), count: rounds * hosts };
}
