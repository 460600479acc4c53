import { once } from "node:events";
import { connect, createSecureContext, type TLSSocket } from "node:tls";
import { generate } from "mqtt-packet";
import { TLS_CURVES } from "../../../schemas/protocol/tls.ts";

const CONNACK = 2;
const PUBLISH = 3;
const PINGREQ = generate({ cmd: "pingreq" });
const SUBSCRIPTION_REFUSED = 128;
/** One source address has too few ports for a large fleet and its closed connections. */
const SOURCE_ADDRESSES = 16;

const secureContext = createSecureContext({ ecdhCurve: TLS_CURVES });
let dialled = 0;

export interface Login {
  clientId: string;
  username?: string;
  password?: string;
}

/** A full handshake on loopback, never a resumed one. Checking the certificate would cost only the generator. */
export async function dialTls(port: number): Promise<TLSSocket> {
  const localAddress = `127.0.0.${1 + (dialled++ % SOURCE_ADDRESSES)}`;
  const socket = connect({ host: "127.0.0.1", port, localAddress, secureContext, rejectUnauthorized: false });
  await once(socket.setNoDelay(true), "secureConnect");
  return socket;
}

export function publishPacket(topic: string, payload: string): Buffer {
  return generate({ cmd: "publish", topic, payload, qos: 0, dup: false, retain: false });
}

/** The least of an MQTT 3.1.1 client, at QoS 0. Muster and the other brokers all get their load from it. */
export class Wire {
  onPublish: (payload: Buffer) => void = () => {};
  /** Settles with the reason, once the connection has closed. */
  readonly closed: Promise<Error>;
  readonly #socket: TLSSocket;
  #unread: Buffer | undefined;
  #awaited: { resolve(): void; reject(error: Error): void } | undefined;
  #fault: Error | undefined;

  static async open(port: number, { password, ...login }: Login, filter: string): Promise<Wire> {
    const wire = new Wire(await dialTls(port));
    await wire.#exchange(generate({ cmd: "connect", keepalive: 0, password, ...login }));
    await wire.#exchange(generate({ cmd: "subscribe", messageId: 1, subscriptions: [{ topic: filter, qos: 0 }] }));
    return wire;
  }

  private constructor(socket: TLSSocket) {
    this.#socket = socket;
    socket.on("data", (chunk: Buffer) => this.#read(chunk));
    socket.on("error", (error) => (this.#fault ??= error));
    this.closed = new Promise((resolve) => {
      socket.on("close", () => {
        this.#fault ??= new Error("The connection closed.");
        this.#awaited?.reject(this.#fault);
        resolve(this.#fault);
      });
    });
  }

  /** Throws if the connection has failed, so that nothing is ever counted without having been sent. */
  write(packet: Buffer): void {
    if (this.#fault) throw this.#fault;
    this.#socket.write(packet);
  }

  /** Resolves once the broker has read all that was written before. */
  ping(): Promise<void> {
    return this.#exchange(PINGREQ);
  }

  close(fault?: Error): void {
    this.#fault ??= fault;
    this.#socket.destroy();
  }

  #exchange(packet: Buffer): Promise<void> {
    return new Promise((resolve, reject) => {
      this.#awaited = { resolve, reject };
      this.write(packet);
    });
  }

  #read(chunk: Buffer): void {
    const bytes = this.#unread ? Buffer.concat([this.#unread, chunk]) : chunk;
    let start = 0;
    while (start < bytes.length) {
      let body = start + 1;
      let length = 0;
      do length += (bytes[body] & 0x7f) << (7 * (body - start - 1));
      while (bytes[body++] & 0x80);
      const end = body + length;
      // This also holds where the length itself is cut short.
      if (end > bytes.length) break;
      const type = bytes[start] >> 4;
      if (type === PUBLISH) this.onPublish(bytes.subarray(body + 2 + bytes.readUInt16BE(body), end));
      else this.#acknowledged(type, bytes[end - 1]);
      start = end;
    }
    this.#unread = start < bytes.length ? bytes.subarray(start) : undefined;
  }

  #acknowledged(type: number, code: number): void {
    const refused = type === CONNACK ? code !== 0 : code === SUBSCRIPTION_REFUSED;
    if (refused) this.close(new Error(`The broker refused with code ${code}.`));
    else this.#awaited?.resolve();
  }
}
