import { type Document, MongoServerError } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { DEFAULT_POOL } from "../../schemas/selector.ts";

/** Ids are random, so a shorter word would be found in some of them by chance. */
const LEAST_OF_AN_ID = 6;
const MAX_TIME_EXPIRED = 50;

/** Options for each query of a search. */
export const IN_TIME = { maxTimeMS: limits.searchMs };

export interface Pattern {
  $regex: string;
  $options: "i";
}

export function wordsOf(search = ""): string[] {
  const words = [...new Set(search.split(/\s+/).filter(Boolean))];
  if (words.length <= limits.searchWords) return words;
  throw new MusterError("invalid_request", `A search can have at most ${limits.searchWords} words. Leave some out.`);
}

/** Finds text in any case. No character of it is special. `before` and `after` are patterns to put around it. */
export function containing(text: string, { before = "", after = "" } = {}): Pattern {
  const literal = text.replace(/[^\w\x80-\uffff]/g, (character) => `\\x{${character.charCodeAt(0).toString(16)}}`);
  return { $regex: before + literal + after, $options: "i" };
}

/** The ways, for an `$or`, in which a word can be in one of these fields. */
export function inFields(word: string, ...fields: string[]): Document[] {
  return fields.map((field) => ({ [field]: containing(word) }));
}

export function inIds(word: string, ...fields: string[]): Document[] {
  return /^\w+$/.test(word) && (word.length >= LEAST_OF_AN_ID || word[1] === "_") ? inFields(word, ...fields) : [];
}

/** The default pool's tag is on all that has no pool, where no label shows it. */
export function inLabels(word: string): Document {
  return { tags: { $elemMatch: { ...containing(word), $ne: `pool=${DEFAULT_POOL}` } } };
}

export function withIds(ids: string[], ...fields: string[]): Document[] {
  return ids.length > 0 ? fields.map((field) => ({ [field]: { $in: ids } })) : [];
}

/** One condition for each word: that it is found in one of the ways given for it. */
export function everyWord(
  words: string[],
  ways: (word: string) => Document[] | Promise<Document[]>,
): Promise<Document[]> {
  return Promise.all(words.map(async (word) => ({ $or: await ways(word) })));
}

/** A query that ran out of time is no outage, and a retry would only run out of time again. */
export function explainTimeout(error: unknown): never {
  if (!(error instanceof MongoServerError && error.code === MAX_TIME_EXPIRED)) throw error;
  throw new MusterError("invalid_request", "The search took too long. Use fewer words, or add a filter.");
}
