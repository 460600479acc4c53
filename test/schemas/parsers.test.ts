import test from "ava";
import fc from "fast-check";
import { PacketGuard } from "../../broker/packet-guard.ts";
import { Problem } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { formatJoinString, parseJoinString } from "../../schemas/protocol/join-string.ts";
import { FLEET_ROOT, fleetKindOf, fleetTopic } from "../../schemas/protocol/topics.ts";
import { parseSelector } from "../../schemas/selector.ts";

const holds = test.macro((t, property) => t.notThrows(() => fc.assert(property(), { seed: 1, numRuns: 3000 })));

/** Valid texts with a few pieces replaced. Random text would hardly ever get past a parser's first check. */
function mangled(texts, pieces) {
  const piece = fc.oneof(fc.constantFrom("", ...pieces), fc.string({ unit: "binary", maxLength: 2 }));
  const edits = fc.array(fc.tuple(fc.noBias(fc.nat()), fc.nat(2), piece), { maxLength: 3 });
  return fc.tuple(fc.constantFrom(...texts), edits).map(([valid, list]) =>
    list.reduce((text, [place, length, inserted]) => {
      const at = place % (text.length + 1);
      return text.slice(0, at) + inserted + text.slice(at + length);
    }, valid),
  );
}

/** The value, or undefined after a refusal that is meant for a person. */
function parsed(parse, text) {
  try {
    return parse(text);
  } catch (error) {
    if (error instanceof Problem && !error.message.includes("hush")) return undefined;
    throw error;
  }
}

/** MQTT's framing, for a stream that is all there. */
function staysWithinLimits(bytes, publishBytes) {
  for (let start = 0; start < bytes.length; ) {
    const header = [...bytes.subarray(start + 1, start + 5)];
    const last = header.findIndex((byte) => byte < 128);
    const digits = last < 0 ? header : header.slice(0, last + 1);
    const length = digits.reduceRight((sum, byte) => sum * 128 + (byte % 128), 0);
    const later = bytes[start] >> 4 === 3 ? publishBytes : limits.joinPacketBytes;
    if (length > (start === 0 ? limits.connectPacketBytes : later)) return false;
    if (last < 0) return header.length < 4;
    start += 1 + digits.length + length;
  }
  return true;
}

test("the packet guard frames any bytes at all as MQTT does, however they are split", holds, () => {
  const byte = fc.oneof(fc.constantFrom(0, 1, 2, 0x30, 0x7f, 0x80, 0x80, 0x81, 0xff), fc.nat(255));
  return fc.property(fc.array(byte, { maxLength: 40, size: "max" }), fc.integer({ min: 1, max: 9 }), (list, step) => {
    const bytes = Buffer.from(list);
    const guard = Object.assign(new PacketGuard(), { publishBytes: 200 });
    let allowed = true;
    for (let at = 0; allowed && at < bytes.length; at += step) allowed = guard.allows(bytes.subarray(at, at + step));
    return allowed === staysWithinLimits(bytes, 200);
  });
});

test("a topic has a fleet kind only if it is that kind's topic", holds, () =>
  fc.property(mangled([fleetTopic("hosts", "h_1"), `${FLEET_ROOT}synced`], ["/", "+", "#"]), (topic) => {
    const [, kind] = /^muster\/v1\/fleet\/([^/]*)\//.exec(topic) ?? [];
    return fleetKindOf(topic) === kind;
  }),
);

function writeSelector(selector) {
  const quoted = (value) => `"${value.replace(/["\\]/g, "\\$&")}"`;
  const term = ({ key, negated, values }) =>
    values ? `${key} ${negated ? "notin" : "in"} (${values.map(quoted)})` : `${negated ? "!" : ""}${key}`;
  return selector.map(term).join(" , ");
}

test("any selector is read back as it was written", holds, () => {
  const key = fc.oneof(fc.constantFrom("in", "notin"), fc.stringMatching(/^[A-Za-z0-9][\w./-]{0,5}$/));
  const value = fc.string({ unit: fc.constantFrom(...`a \t,()"'=!\\é\u00a0\u2028`), maxLength: 5 });
  const requirement = fc.record(
    { key, negated: fc.boolean(), values: fc.array(value, { minLength: 1, maxLength: 3 }) },
    { requiredKeys: ["key", "negated"] },
  );
  return fc.property(
    fc.array(requirement, { maxLength: 4 }),
    (selector) => JSON.stringify(parseSelector(writeSelector(selector))) === JSON.stringify(selector),
  );
});

test("a mangled selector is refused in words, or means something that can be written down", holds, () => {
  const texts = ['a=1,b!="x,y"', 'c in (x, "y)"), !d', "e notin (1),f"];
  return fc.property(mangled(texts, [..."\"\\,()=! \n'", " in "]), (text) => {
    const selector = parsed(parseSelector, text);
    return !selector || JSON.stringify(parseSelector(writeSelector(selector))) === JSON.stringify(selector);
  });
});

test("a mangled join string is refused without being quoted, or names servers that can be dialled", holds, () => {
  const tail = `/${"a".repeat(64)}/hush`;
  const texts = [`muster://lab:8883,10.0.0.2:10${tail}`, `muster://[::1]:65535${tail}`, `muster+wss://lab:443${tail}`];
  return fc.property(mangled(texts, [..."/:,@[]#?%. \n09"]), (text) => {
    const details = parsed(parseJoinString, text);
    if (!details) return true;
    const again = parseJoinString(formatJoinString(details));
    const dialable = ({ hostname, port, username, search, hash }) =>
      hostname && port !== "0" && !(username + search + hash);
    const hosts = ({ urls }) => urls.map((url) => new URL(url).host).join();
    return (
      details.urls.every((url) => dialable(new URL(url))) &&
      hosts(again) === hosts(details) &&
      again.token === details.token &&
      text.includes(`/${again.fingerprint}`)
    );
  });
});
