import test from "ava";
import { withoutStaleQueries } from "../../../schemas/protocol/replayed-terminal-queries.ts";

const QUERIES = [
  ...["Z", "[6n", "[?6n", "[c", "[>0c", "[18t", "[x", "[>q", "[?u", "[?4m", "[?1;1S", "[?2026$p", "[1;1;1;1;2;2*y"],
  ...["[?1004h", "P$qm\x1b\\", "P+q544e\x1b\\", "]11;?\x07", "]52;c;?\x1b\\", "_Ga=q;AAAA\x1b\\"],
]
  .map((rest) => `\x1b${rest}`)
  .concat("\x05");
const DRAWING =
  "é\xff\x9b[6n\x1b[1;31m\x1b[2J\x1b[s\x1b[u\x1b[2S\x1b[?25h\x1b[2 q\x1b[!p\x1b]0;title\x07\x1b(0\x1bc\r\n";

/** What a terminal gets of some replayed chunks and a live one, without the NULs that it ignores. */
function shown(replayed, live) {
  const filter = withoutStaleQueries();
  const chunks = [...replayed, live].map((text, at) => filter(Buffer.from(text, "latin1"), at < replayed.length));
  return Buffer.concat(chunks).toString("latin1").replaceAll("\0", "");
}

test("replayed output keeps its drawing and loses its queries, wherever it is split", (t) => {
  const output = DRAWING + QUERIES.join(".") + DRAWING;
  const expected = DRAWING + ".".repeat(QUERIES.length - 1) + DRAWING;
  t.is(shown([...output], ""), expected);
  for (let at = 0; at < output.length; at++) t.is(shown([output.slice(0, at), output.slice(at)], ""), expected);
});

test("a query that ends in live output reaches the terminal whole", (t) => {
  for (const query of QUERIES) {
    for (let at = 0; at < query.length; at++) t.is(shown([query.slice(0, at)], query.slice(at)), query);
  }
});

test("a string that never ends is not held back", (t) => {
  const noise = `\x1b]${"x".repeat(5000)}`;
  t.is(withoutStaleQueries()(Buffer.from(noise), true).length, noise.length);
});
