import { limits } from "../schemas/limits.ts";

const PUBLISH_TYPE = 3;
const MOST_LENGTH_BYTES = 4;

/**
 * Follows the length headers in a client's byte stream. Aedes has no limit of its own: it buffers whatever length a
 * packet declares, up to 256 MiB, before any hook runs.
 */
export class PacketGuard {
  /** The largest PUBLISH allowed. The authorizer raises it once it knows the client. */
  publishBytes: number = limits.joinPacketBytes;
  #first = true;
  #type: number | undefined;
  #length = 0;
  #lengthBytes = 0;
  #bodyBytesLeft = 0;

  /** False once the stream has declared a packet that is too large. Chunks may end anywhere. */
  allows(chunk: Uint8Array): boolean {
    let position = this.#bodyBytesLeft;
    while (position < chunk.length) {
      const byte = chunk[position++] as number;
      if (this.#type === undefined) {
        this.#type = byte >> 4;
        continue;
      }
      this.#length += (byte & 0x7f) << (7 * this.#lengthBytes++);
      if (this.#length > this.#limit()) return false;
      if (byte & 0x80) {
        if (this.#lengthBytes === MOST_LENGTH_BYTES) return false;
        continue;
      }
      position += this.#length;
      this.#first = false;
      this.#type = undefined;
      this.#length = 0;
      this.#lengthBytes = 0;
    }
    this.#bodyBytesLeft = position - chunk.length;
    return true;
  }

  #limit(): number {
    if (this.#first) return limits.connectPacketBytes;
    return this.#type === PUBLISH_TYPE ? this.publishBytes : limits.joinPacketBytes;
  }
}
