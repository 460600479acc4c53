import test from "ava";
import fc from "fast-check";
import { match } from "../../../control-plane/scheduling/matching.ts";

/** By trying every assignment. */
const canFill = (count, candidates, role = 0) =>
  role === count ||
  candidates.some(
    (candidate, index) => candidate.roles & (1 << role) && canFill(count, candidates.toSpliced(index, 1), role + 1),
  );

test("roles get a valid assignment whenever one exists, from the earliest candidates that allow one", (t) => {
  const cases = fc.tuple(fc.integer({ min: 1, max: 5 }), fc.array(fc.tuple(fc.nat(31), fc.nat(31)), { maxLength: 8 }));
  let found = 0;
  fc.assert(
    fc.property(cases, ([count, masks]) => {
      const candidates = masks.map(([one, other], index) => ({ roles: index % 2 ? one & other : one, index }));
      const chosen = match(count, candidates);
      if (!chosen) return !canFill(count, candidates);
      found++;
      const last = Math.max(...chosen.map(({ index }) => index));
      const valid = new Set(chosen).size === count && chosen.every(({ roles }, role) => roles & (1 << role));
      return valid && !canFill(count, candidates.slice(0, last));
    }),
    { numRuns: 3000 },
  );
  t.true(found > 300);
});
