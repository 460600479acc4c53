import { randomBytes, randomFillSync, timingSafeEqual } from "node:crypto";
import { sha256 } from "@noble/hashes/sha2.js";

/** No i, l, o or u, which people misread. */
const ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz";

const entropy = Buffer.alloc(4096);
let entropyUsed = entropy.length;

function randomText(length: number): string {
  if (entropyUsed + length > entropy.length) {
    randomFillSync(entropy);
    entropyUsed = 0;
  }
  const start = entropyUsed;
  for (; entropyUsed < start + length; entropyUsed++) {
    entropy[entropyUsed] = ALPHABET.charCodeAt((entropy[entropyUsed] as number) % ALPHABET.length);
  }
  return entropy.toString("latin1", start, entropyUsed);
}

/** Random from its first character, so that a short prefix is enough to type. */
export function newId(prefix: string): string {
  return `${prefix}_${randomText(16)}`;
}

let lastOrder = 0n;

/** A time with room after it for the ids of one millisecond, as text that sorts the same way. */
function orderText(order: bigint): string {
  return Array.from(order.toString(32).padStart(11, "0"), (digit) => ALPHABET[Number.parseInt(digit, 32)]).join("");
}

/** Sorts before every ordered id that was made from this time on. */
export function firstOrderedId(prefix: string, time: Date): string {
  return `${prefix}_${orderText(BigInt(Math.max(0, time.getTime())) << 10n)}`;
}

/** Sorts after every id that this process has made, even if the clock goes back. The end is random. */
export function newOrderedId(prefix: string): string {
  const now = BigInt(Date.now()) << 10n;
  lastOrder = now > lastOrder ? now : lastOrder + 1n;
  return `${prefix}_${orderText(lastOrder)}${randomText(7)}`;
}

/** 256 random bits. The prefix lets people and secret scanners tell what it is. */
export function newSecret(prefix: string): string {
  return `${prefix}_${randomBytes(32).toString("base64url")}`;
}

/** Secrets are long and random, so a plain hash protects them as well as a slow one would. */
export function digestOf(secret: string): string {
  return Buffer.from(sha256(Buffer.from(secret))).toString("base64url");
}

export function sameDigest(one: string, other: string): boolean {
  return timingSafeEqual(Buffer.from(one), Buffer.from(other));
}
