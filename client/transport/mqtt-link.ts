// MQTT.js takes longer to load than a command's requests take, and adds only what Muster does itself: dialling,
// reconnecting and repeating. So this uses just its codec.
import type { Duplex } from "node:stream";
import { generate, type IConnectPacket, type Packet, parser, writeToStream } from "mqtt-packet";
import { ConnectionRefused, connackCodes, type RefusalReason } from "../../schemas/errors.ts";

// The cache costs 65,536 buffers at start-up to save one small allocation a packet.
writeToStream.cacheNumbers = false;

const LAST_PACKET_ID = 65_535;
const SUBSCRIPTION_REFUSED = 128;

/** `keepalive` is in seconds, and zero turns it off. */
export type Login = Pick<IConnectPacket, "clientId" | "username" | "password"> & { keepalive: number };

export interface LinkEvents {
  message(topic: string, payload: Buffer): void;
  /** The link is of no more use, and its owner must destroy the stream. */
  failed(error: Error): void;
}

function refusal(code: number | undefined): Error {
  const reason = (Object.keys(connackCodes) as RefusalReason[]).find((key) => connackCodes[key] === code);
  return reason ? new ConnectionRefused(reason) : new Error(`refused with code ${code}`);
}

/** An MQTT 3.1.1 client at QoS 0, on a stream that is open. After a failure or a close, its promises never settle. */
export class MqttLink {
  /** Resolves once the server has accepted the login. */
  readonly accepted: Promise<void>;
  readonly #stream: Duplex;
  readonly #events: LinkEvents;
  readonly #subscribing = new Map<number | undefined, (granted: boolean) => void>();
  #onAccepted: (() => void) | undefined;
  #packetId = 0;
  /** Halves of the keepalive period since the server last acknowledged anything. */
  #quietHalves = 0;
  #keepalive: NodeJS.Timeout | undefined;

  constructor(stream: Duplex, login: Login, events: LinkEvents) {
    this.#stream = stream;
    this.#events = events;
    const packets = parser().on("error", events.failed);
    packets.on("packet", (packet) => stream.destroyed || this.#receive(packet));
    stream.on("data", (data: Buffer) => packets.parse(data)).on("error", events.failed);
    stream.once("close", () => clearInterval(this.#keepalive));
    this.accepted = new Promise((resolve) => {
      this.#onAccepted = () => {
        if (login.keepalive) this.#keepalive ??= setInterval(() => this.#keepAlive(), login.keepalive * 500);
        resolve();
      };
    });
    this.#send({ cmd: "connect", protocolVersion: 4, clean: true, ...login });
  }

  /** Rejects if the server refuses any of the filters. */
  subscribe(filters: string[]): Promise<void> {
    this.#packetId = (this.#packetId % LAST_PACKET_ID) + 1;
    const messageId = this.#packetId;
    this.#send({ cmd: "subscribe", messageId, subscriptions: filters.map((topic) => ({ topic, qos: 0 })) });
    return new Promise((resolve, reject) =>
      this.#subscribing.set(messageId, (granted) =>
        granted ? resolve() : reject(new Error(`The server refused a subscription to ${filters.join(", ")}.`)),
      ),
    );
  }

  publish(topic: string, payload: Buffer): void {
    this.#send({ cmd: "publish", topic, payload, qos: 0, dup: false, retain: false });
  }

  ping(): void {
    this.#send({ cmd: "pingreq" });
  }

  /** Everything sent in one turn of the event loop leaves in one write. */
  #send(packet: Packet): void {
    const stream = this.#stream;
    if (!stream.writable) return;
    if (!stream.writableCorked) {
      stream.cork();
      process.nextTick(() => stream.uncork());
    }
    stream.write(generate(packet));
  }

  #receive(packet: Packet): void {
    if (packet.cmd === "publish") {
      // This does not put off the next ping, since the server expects to hear from a client that only listens.
      this.#events.message(packet.topic, packet.payload as Buffer);
      return;
    }
    this.#quietHalves = 0;
    this.#keepalive?.refresh();
    if (packet.cmd === "suback") {
      this.#subscribing.get(packet.messageId)?.(!(packet.granted as number[]).includes(SUBSCRIPTION_REFUSED));
      this.#subscribing.delete(packet.messageId);
    } else if (packet.cmd === "connack") {
      if (packet.returnCode === 0) this.#onAccepted?.();
      else this.#events.failed(refusal(packet.returnCode));
    }
  }

  /** Counts ticks and not time, so that a process that was suspended pings before it gives up. */
  #keepAlive(): void {
    if (++this.#quietHalves === 2) this.ping();
    else if (this.#quietHalves > 2) this.#events.failed(new Error("no answer to a ping"));
  }
}
