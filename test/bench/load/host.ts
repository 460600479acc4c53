import { randomBytes } from "node:crypto";
import { scopePrefix } from "../../../schemas/protocol/topics.ts";
import { DEVICES_PER_HOST } from "../sizes.ts";
import { Caller } from "./caller.ts";
import { type Login, publishPacket, type Wire } from "./wire.ts";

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

  topic(operation: string): string {
    return scopePrefix("host", this.id) + operation;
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
      actions: [ACTION],
    };
  }

  async enrollDevice(slot: number): Promise<void> {
    this.deviceIds[slot] = (await this.caller.request("devices/enroll", this.describeDevice(slot))).device_id;
  }

  /** With no `request_id`, Muster answers only if it refuses. */
  heartbeatPacket(status: string, request_id?: number): Buffer {
    const devices = this.deviceIds.map((device_id) => ({ device_id, status }));
    return publishPacket(this.topic("heartbeat"), JSON.stringify({ request_id, devices }));
  }

  heartbeat(status = "ready"): Promise<unknown> {
    return this.caller.send(0, this.heartbeatPacket(status, 0));
  }
}

/**
 * Returns the way to send rounds of one heartbeat a host. A round ends with a ping on the wire that was written last,
 * so a broker never falls behind and gets to read several of a host's heartbeats at once. The `statuses` take turns.
 */
export function heartbeatRounds(hosts: Host[], wires: Wire[], statuses = ["ready"]): (rounds: number) => Promise<void> {
  const turns = statuses.map((status) => hosts.map((host) => host.heartbeatPacket(status)));
  let sent = 0;
  return async (rounds) => {
    for (let round = 0; round < rounds; round++) {
      const packets = turns[sent++ % turns.length];
      for (let index = 0; index < wires.length; index++) wires[index].write(packets[index]);
      await wires.at(-1).ping();
    }
  };
}

/** How many rounds make up so many heartbeats, and how many go before them to warm up. */
export function planRounds(heartbeats: number, hosts: number) {
  const rounds = Math.ceil(heartbeats / hosts);
  return { rounds, warmUp: Math.ceil(rounds / 5), count: rounds * hosts };
}
