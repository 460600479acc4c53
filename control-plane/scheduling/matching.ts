/** `roles` has a bit set for each role that it could fill. */
export interface Fitting {
  roles: number;
}

/**
 * Gives each of `count` roles a candidate of its own, if that can be done: bipartite matching, by augmenting paths.
 * A candidate that is taken may change roles but is never dropped, so the result has the earliest candidates that any
 * assignment could have, and no more of them are read than that needs.
 */
export function match<Candidate extends Fitting>(
  count: number,
  candidates: Iterable<Candidate>,
): Candidate[] | undefined {
  const chosen: Candidate[] = [];
  let filled = 0;
  // A search that fails proves that the roles which it visited can take nobody else, so they stay marked.
  let closed = 0;
  let visited = 0;
  function place(candidate: Candidate): boolean {
    for (let role = 0; role < count; role++) {
      if (!(candidate.roles & ~visited & (1 << role))) continue;
      visited |= 1 << role;
      const other = chosen[role];
      if (other && !place(other)) continue;
      chosen[role] = candidate;
      return true;
    }
    return false;
  }
  for (const candidate of candidates) {
    visited = closed;
    if (!place(candidate)) closed = visited;
    else if (++filled === count) return chosen;
  }
  return undefined;
}
