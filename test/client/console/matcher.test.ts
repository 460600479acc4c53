import test from "ava";
import fc from "fast-check";
import { Expecter } from "../../../client/console/expect.ts";
import { OutputMatcher } from "../../../client/console/output-matcher.ts";
import { patternOf } from "../../../client/console/pattern.ts";
import { TerminalText } from "../../../client/console/terminal-text.ts";

const KEEP = 2 ** 26;

function shown(pieces) {
  const terminal = new TerminalText(0, false);
  for (const piece of pieces) terminal.write(Buffer.from(piece));
  return terminal.text;
}

function matcherOf(output, window = 8192) {
  const matcher = new OutputMatcher(window);
  const add = (more) => matcher.add(Buffer.from(more), KEEP);
  add(output);
  return { matcher, add, take: (wanted) => matcher.take(patternOf(wanted))?.[0] };
}

const SCREENS = {
  "colours are left out": ["\x1b[1;32mPA\x1b[38:5:2mSS\x1b(B\x1b[m\r\n", "PASS\n"],
  "titles and links are left out": ["\x1b]0;FAIL\x07a\x1b]8;;FAIL\x1b\\b\x1bP$qFAIL\x1b\\\x1b[?2004h", "ab"],
  "every kind of line end is one": ["a\r\nb\nc\r\r\nd\n\re\r\n\r\nf\r\x1b[K\n", "a\nb\nc\nd\ne\n\nf\n"],
  "a line that is redrawn is a new line": ["10%\r100%\r\x1b[2Kdone\x1b[5;1Hok", "10%\n100%\ndone\nok"],
  "a backspace moves back, to overwrite or erase": ["PASX\bS!?\b \b\b \b\r\nabc\b\b\r\n\b\bd", "PASS\nabc\nd"],
  "the cursor moves and erases within its line": ["FAIL\x1b[4D\x1b[Ka\x1b[2Cbxc\x1b[2D\x1b[P", "a  bc"],
  "characters of several bytes stay whole": ["21°C ✓ 🙂x\b\b✓", "21°C ✓ ✓x"],
  "controls that show nothing are left out": ["\0\x07log\x7fin:\t ", "login:\t "],
  "noise that opens a sequence hides one line at most": ["\x1bPnoise\r\nlogin:", "\nlogin:"],
  "a broken character does not take the next with it": [Buffer.from("\xe2\x9cok", "latin1"), "\ufffdok"],
};
for (const [title, [output, text]] of Object.entries(SCREENS)) {
  test(`${title}, whole or a byte at a time`, (t) => {
    t.is(shown([output]), text);
    t.is(shown([...Buffer.from(output)].map((byte) => [byte])), text);
  });
}

test("any bytes give the same text however they are cut", (t) => {
  const byte = fc.oneof(fc.nat(255), fc.constantFrom(...Buffer.from("\x1b\x1b[[]\r\n\b2CDKm°✓")));
  const same = fc.property(fc.array(fc.array(byte)), (pieces) => void t.is(shown(pieces), shown([pieces.flat()])));
  fc.assert(same, { seed: 48, numRuns: 1000 });
});

test("a pattern may write a line's end in any of the usual ways", (t) => {
  const patterns = [
    ...[/ping (\d+)\r/, /^ping \d+$/m, /42\r\nok/, /42\nok/, /42\r?\nok/, /42\r+\nok/, /42(\r)?\nok/],
    ...[/42[\r\n]+ok/, /42[\r]ok/, /42(\r\n|\n)ok/, "42\r\nok", "42\nok", "42\r"],
  ];
  for (const end of ["\r\n", "\n", "\r"]) {
    const output = `ping \x1b[1m42\x1b[0m${end}ok${end}`;
    t.deepEqual(
      patterns.filter((pattern) => !matcherOf(output).take(pattern)),
      [],
    );
    t.is(matcherOf(output).take(/[^\r]+/), "ping 42");
  }
  t.is(matcherOf("C:\\root\n").take("C:\\r"), "C:\\r");
});

test("a pattern that names an invisible control searches the output as it came, from the same place", (t) => {
  const { take } = matcherOf("\x06é one\x02two\r\n\x03three \x06four");
  t.is(take("one"), "one");
  t.is(take("\x02two\r\n\x03"), "\x02two\r\n\x03");
  t.is(take("two"), undefined);
  t.is(take("three"), "three");
  t.is(take("\x06"), "\x06");
  t.is(take("\x06"), undefined);
});

test("a match is used up, and what is written over it is new", (t) => {
  const { take, add } = matcherOf("autoboot:  2 ");
  t.is(take(/\d/), "2");
  t.is(take(/\d/), undefined);
  add("\b\b\b 1 ");
  t.is(take(/\d/), "1");
  add("\r\n");
  t.is(take(/\d|auto/), undefined);
});

test("nothing matches before a mark or across a gap, even output that arrives after the mark is known", (t) => {
  const { matcher, take, add } = matcherOf("PASS 1\n");
  matcher.skipTo(14);
  add("PASS 2\nPASS 3\nPA");
  t.is(take(/PASS \d/), "PASS 3");
  matcher.addGap(5);
  add("SS 4\n");
  t.is(take(/PASS \d/), undefined);
});

test("the edge of the window is neither the start nor the end of a line", (t) => {
  for (let length = 0; length < 70; length++) {
    const { take } = matcherOf(`${".".repeat(length)}\n${"not OK\nOKAY\n".repeat(50)}value 12345\n`, 32);
    t.is(take(/^OK$|value \d+/m), "value 12345");
  }
});

test("every line of a long backlog is matched in turn, and an endless line or sequence is got past", (t) => {
  const lines = Array.from({ length: 20_000 }, (_, index) => `line ${index}\n`);
  const { take, add } = matcherOf(lines.join(""));
  t.true(lines.every((line) => take(/line \d+\n/) === line));
  for (const filler of ["x", "\x1b[999Cx\b", "\x1b]"]) add(filler.repeat(20_000));
  add(`\x1b[${"1".repeat(2 ** 20)} found`);
  t.is(take("found"), "found");
});

test("a wait searches nothing until the host has answered its own question", async (t) => {
  const asked = [];
  const expecter = new Expecter((id) => asked.push(id));
  expecter.add(Buffer.from("boot 1\n"), false);
  const abandoned = expecter.expect("never", Infinity);
  expecter.fail(new Error("given up"));
  await t.throwsAsync(abandoned);
  const waiting = expecter.expect(/boot \d/, Infinity);
  expecter.takeMark(asked[0], { offset: 0 });
  expecter.reconnected();
  expecter.takeMark(asked[2], { offset: 7 });
  expecter.add(Buffer.from("boot 2\n"), false);
  t.is((await waiting)[0], "boot 2");
});
