import { writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { readLines } from "../../cli/line-file.ts";
import { readTokenFile } from "../../cli/tokens/token-file.ts";
import { tempDir } from "../support/process.ts";

const [A, B] = ["9f86d081884c7d659a2feaa0c55ad015", "n4bQgYhMfWWaL+qgxVrQFa/TxsA="];

function fileWith(content) {
  const path = join(tempDir(), "list.txt");
  writeFileSync(path, content);
  return path;
}

test("a token file reads the same however an editor or a spreadsheet saved it", async (t) => {
  for (const content of [
    `${A} site=oslo\n${B}\n`,
    `\ufeff${A} site=oslo\r\n\r\n${B}`,
    `# batch 7\r  ${A}\u00a0site=oslo # rack 1\r${B}\t`,
    `"${A}","site=oslo"\n,\n"${B}",""\n`,
    `${A};site=oslo;\n${B};;\n`,
    Buffer.from(`\ufeff${A}\tsite=oslo\r\n${B}\r\n`, "utf16le"),
  ]) {
    t.deepEqual(await readTokenFile(fileWith(content)), [
      { token: A, labels: { site: "oslo" } },
      { token: B, labels: {} },
    ]);
  }
});

test("a heading never becomes a token", async (t) => {
  const headings = [
    "token",
    "token,labels",
    "enrollment_token",
    "EnrollmentTokenValue",
    "PROVISIONING-SECRET",
    '"device.activation.code",',
    "tokens-export-2026-01-02.csv",
    "Tokens for the March batch",
    "----------------------",
  ];
  for (const heading of headings) {
    await t.throwsAsync(readTokenFile(fileWith(`# batch\n${heading}\n${A}\n`)), { message: /line 2: / }, heading);
  }
  await t.throwsAsync(readTokenFile(fileWith(`${A}\nenrollment_token\n${B}\n`)), { message: /line 2: .*heading/ });
  await t.throwsAsync(readTokenFile(fileWith(`${A}\n====================\n${B}\n`)), { message: /line 2: .*heading/ });
});

test("a faulty line is refused by its number, and never quoted", async (t) => {
  for (const line of [
    ",site=berlin-datacenter-4",
    `${B} oslo`,
    `${B} site="new york"`,
    `${B} site=“oslo”`,
    `${B} ${A}`,
    `${B} $a=b`,
    `muster://lab:8883/${B}`,
    A,
  ]) {
    const { message } = await t.throwsAsync(
      readTokenFile(fileWith(`${A}\n${line}\n`)),
      { message: /line 2|lines 1 and 2/ },
      line,
    );
    t.false(message.includes(A) || message.includes(B));
  }
});

test("a # within a name does not start a comment", async (t) => {
  const lines = await readLines(fileWith("#old\nrack #3\nlab-1 # spare\nlab-2 #\n"), "a list");
  t.deepEqual(
    lines.map(({ text }) => text),
    ["rack #3", "lab-1", "lab-2"],
  );
});
