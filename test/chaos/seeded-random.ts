import { createHash } from "node:crypto";

/** Seeded choices. Each name has a sequence of its own, so that one user's pace does not change another's choices. */
export function seededRandom(seed: number, name: string) {
  let draws = 0;
  const below = (limit: number) =>
    createHash("sha256").update(`${seed} ${name} ${draws++}`).digest().readUInt32BE() % limit;
  return {
    below,
    pick: <T>(items: T[]) => items[below(items.length)],
    shuffled: <T>(items: T[]) =>
      items
        .map((item) => ({ item, place: below(2 ** 32) }))
        .sort((a, b) => a.place - b.place)
        .map(({ item }) => item),
  };
}
