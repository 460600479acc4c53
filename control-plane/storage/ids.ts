import { randomBytes, randomInt, timingSafeEqual } from "node:crypto";
import { sha256 } from "@noble/hashes/sha2.js";

/** No i, l, o or u, which people misread. */
const ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz";
const RANDOM_CHARACTERS = 16;

/** Random from its first character, so that a short prefix is enough to type. */
export function newId(prefix: string): string {
  const characters = Array.from({ length: RANDOM_CHARACTERS }, () => ALPHABET[randomInt(ALPHABET.length)]);
  return `${prefix}_${characters.join("")}`;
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
