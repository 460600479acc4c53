import { runInNewContext } from "node:vm";
import test from "ava";
import fc from "fast-check";
import { labelValue } from "../../schemas/fields.ts";
import { formatTerm, parseSelector, selectorMatches } from "../../schemas/selector.ts";
import { enrollHost, hostOf } from "../support/raw-client.ts";
import { sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test);

test("each kind of term is read, with or without spaces", (t) => {
  t.deepEqual(parseSelector(' a = 1 ,b==two words,c!=, d in ( x , "y,z" ),e notin(x),f, ! g'), [
    { key: "a", negated: false, values: ["1"] },
    { key: "b", negated: false, values: ["two words"] },
    { key: "c", negated: true, values: [""] },
    { key: "d", negated: false, values: ["x", "y,z"] },
    { key: "e", negated: true, values: ["x"] },
    { key: "f", negated: false },
    { key: "g", negated: true },
  ]);
});

test("a selector that could be misread is refused", (t) => {
  const texts = [
    ",",
    "=a",
    "a=1 b=2",
    "a=1;b=2",
    "a b",
    "a in x",
    "a in (x",
    'a="x',
    "!a=1",
    "a>1",
    "a,,b",
    "a,".repeat(33),
  ];
  for (const text of [...texts, "a!='x'", "a!=“x”", "a notin ('x')"]) {
    t.throws(() => parseSelector(text), { code: "invalid_request" }, text);
  }
});

test("a label as the CLI shows it is a selector for that label", (t) => {
  const unit = fc.constantFrom(...`a ,()"'=!\\“é\u00a0\u2028`);
  const values = fc.string({ unit }).filter((value) => labelValue.safeParse(value).success);
  const property = fc.property(
    values,
    (value) => void t.deepEqual(parseSelector(formatTerm("k", value))[0].values, [value]),
  );
  fc.assert(property, { seed: 1, numRuns: 1000 });
});

test("no text makes the parser backtrack", (t) => {
  // At 50 times the limit, a linear parse takes milliseconds and a quadratic one would outlast the watchdog.
  const piece = fc.string({
    unit: fc.constantFrom("a", " ", "\t", '"', "\\", ",", "(", ")", "=", "!", " in ("),
    maxLength: 3,
  });
  const property = fc.property(
    fc.constantFrom("", "a", "a=", 'a="', "a in (", "!"),
    piece,
    piece,
    (start, run, end) => {
      const parse = () => parseSelector(start + "".padEnd(200_000, run) + end);
      try {
        return Array.isArray(runInNewContext("parse()", { parse }, { timeout: 10_000 }));
      } catch (error) {
        return error.code === "invalid_request";
      }
    },
  );
  t.notThrows(() => fc.assert(property, { seed: 1, numRuns: 150, endOnFailure: true }));
});

test("selectorMatches agrees with MongoDB", async (t) => {
  const key = fc.constantFrom("a", "a.b", "aXb", "ab", "pool", "constructor");
  const value = fc.constantFrom("", "x", "X", "x=y", "default", ".*");
  const labelSets = fc.sample(fc.dictionary(key, value), { seed: 1, numRuns: 30 });
  const hosts = await Promise.all(
    labelSets.map(async (labels) => hostOf(server, await enrollHost(server, {}, { labels }))),
  );
  const term = fc
    .tuple(key, value, value)
    .chain(([k, v, w]) =>
      fc.constantFrom(
        k,
        `!${k}`,
        `${k}="${v}"`,
        `${k}!="${v}"`,
        `${k} in ("${v}","${w}")`,
        `${k} notin ("${v}","${w}")`,
      ),
    );
  const property = fc.asyncProperty(fc.array(term, { maxLength: 3 }), async (terms) => {
    const { items } = await server.admin.request("hosts/list", { selector: terms.join() });
    const expected = hosts.filter(({ labels }) => selectorMatches(parseSelector(terms.join()), labels));
    t.deepEqual(
      items.map(({ host_id }) => host_id),
      expected.map(({ host_id }) => host_id).sort(),
    );
  });
  await fc.assert(property, { seed: 1, numRuns: 300 });
});
