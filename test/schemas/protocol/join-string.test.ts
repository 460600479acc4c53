import test from "ava";
import fc from "fast-check";
import { workOutAddresses } from "../../../cli/server/addresses.ts";
import { Problem } from "../../../schemas/errors.ts";
import { formatJoinString, parseJoinString } from "../../../schemas/protocol/join-string.ts";
import {
  claimedPrincipal,
  FLEET_ROOT,
  filterMatches,
  fleetCoverage,
  fleetTopic,
  scopePrefix,
} from "../../../schemas/protocol/topics.ts";

const holds = test.macro((t, property) => t.notThrows(() => fc.assert(property, { seed: 1, numRuns: 1000 })));
const levels = (...names) => fc.array(fc.constantFrom(...names), { minLength: 1, maxLength: 3 });
const filterOf = (...names) =>
  fc.tuple(levels(...names, "+"), fc.constantFrom([], ["#"])).map((parts) => parts.flat().join("/"));

test(
  "filters match topics by MQTT's rules",
  holds,
  fc.property(filterOf("a", "b", ""), levels("a", "b", ""), (filter, topic) => {
    const pattern = new RegExp(`^${filter.replaceAll("+", "[^/]*").replace("/#", "(/.*)?")}$`);
    return filterMatches(filter, topic.join("/")) === pattern.test(topic.join("/"));
  }),
);

test(
  "a snapshot covers exactly the entities whose changes the filter hears",
  holds,
  fc.property(
    fc.oneof(fc.constant("#"), filterOf("hosts", "devices", "h_1", "synced")),
    fc.constantFrom("hosts", "devices"),
    fc.constantFrom("h_1", "h_2"),
    (rest, kind, id) => {
      const coverage = fleetCoverage(FLEET_ROOT + rest, kind);
      return (
        (coverage !== undefined && (coverage.id ?? id) === id) ===
        filterMatches(FLEET_ROOT + rest, fleetTopic(kind, id))
      );
    },
  ),
);

const clientId = fc
  .array(fc.constantFrom("k", "join", "-", "/", "#", "+", "\n", "a".repeat(16)), { maxLength: 4 })
  .map((parts) => parts.join(""));
test(
  "an accepted client id is one topic level, and belongs to the account that logs in",
  holds,
  fc.property(clientId, fc.constantFrom(undefined, "k", "kk", "join"), (id, username) => {
    const principal = claimedPrincipal(id, username, "secret");
    if (!principal) return true;
    return (
      /^muster\/v1\/\w+\/[\w-]+\/$/.test(scopePrefix(principal.kind, id)) && id.split("-")[0] === (username ?? "join")
    );
  }),
);

const host = fc.oneof(fc.domain(), fc.ipV4(), fc.constantFrom("[::1]", "[2001:db8::7]"));
const details = fc.record(
  {
    urls: fc.array(
      fc.tuple(host, fc.integer({ min: 1, max: 65_535 })).map(([name, port]) => `mqtts://${name}:${port}`),
      { minLength: 1 },
    ),
    fingerprint: fc.stringMatching(/^[0-9a-f]{64}$/),
    token: fc.stringMatching(/^[!-~]{1,256}$/),
  },
  { requiredKeys: ["urls", "fingerprint"], noNullPrototype: true },
);

test("a join string gives back what was put in, with white space around it or not", (t) => {
  fc.assert(
    fc.property(details, (given) => void t.deepEqual(parseJoinString(` ${formatJoinString(given)}\r\n`), given)),
    { seed: 1 },
  );
});

test("a join string that is cut short or wrapped is refused without being quoted", (t) => {
  const whole = formatJoinString({ urls: ["mqtts://lab:8883"], fingerprint: "a".repeat(64), token: "hush-hush" });
  for (let cut = 1; cut < whole.length; cut++) {
    const wrapped = `${whole.slice(0, cut)}\n${whole.slice(cut)}`;
    t.notRegex(t.throws(() => parseJoinString(wrapped), { instanceOf: Problem }).message, /hush/);
    if (cut < whole.indexOf("/hush")) t.throws(() => parseJoinString(whole.slice(0, cut)), { instanceOf: Problem });
  }
});

test("--advertise takes names, addresses and ports, and refuses what no host could dial", (t) => {
  const urls = workOutAddresses("0.0.0.0", ["Lab.example, 10.0.0.2:443", "[::1]:1", "::1"]).advertisedUrls(8883);
  t.deepEqual(urls, ["mqtts://lab.example:8883", "mqtts://10.0.0.2:443", "mqtts://[::1]:1", "mqtts://[::1]:8883"]);
  for (const text of ["0.0.0.0", "https://lab", "lab:0", "lab:70000", "8883", "10.0.0.300", "fe80::1%eth0", "a/b"]) {
    t.throws(() => workOutAddresses("0.0.0.0", [text]), { message: /^--advertise .* is not a way/ }, text);
  }
});
