import { randomBytes } from "node:crypto";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { limits } from "../../../schemas/limits.ts";
import { portableName } from "../../../system/file-names.ts";
import { SURVIVE_SIZE_LIMIT } from "../../support/agent.ts";
import { finished, spawnProgram, tempDir } from "../../support/process.ts";
import { fileWith, newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const upload = (content, name?) => server.admin.upload(fileWith(content, name));

test("an input keeps its extension and nothing else of its name", async (t) => {
  const lab = await newLab(t, server);
  const files = {
    a: await upload("1", "-my [app].hex"),
    b: await upload("2", "x.tar.gz"),
    c: await upload("", "y.$(z)"),
  };
  t.is((await lab.sh('ls in; cat "$MUSTER_FILE_A"', { files })).stdout, "a.hex\nb.tar.gz\nc\n1");
});

test("an action can spoil neither the cache nor a later input, and a cached file is not fetched again", async (t) => {
  const lab = await newLab(t, server);
  const files = { image: await upload("good") };
  const cached = join(lab.stateDir, "cache", files.image.sha256);
  await lab.sh("echo bad > in/image", { files });
  t.is(readFileSync(cached, "utf8"), "good");
  writeFileSync(cached, "evil");
  t.is((await lab.sh("cat in/image", { files })).stdout, "good");

  const pieces = server.db.collection("file_pieces");
  t.is(
    (await pieces.updateOne({ data: Buffer.from("good") }, { $set: { data: Buffer.from("rot!") } })).modifiedCount,
    1,
  );
  t.is((await lab.sh("cat in/image", { files })).stdout, "good");
  writeFileSync(cached, "evil");
  const failed = await lab.sh("cat in/image", { files });
  t.like(failed, { cause: "lab", stdout: "" });
  t.regex(failed.message, /could not fetch the file image.*SHA-256/);
});

test("the cache stays within its size, and keeps what was used last", async (t) => {
  const lab = await newLab(t, server, { config: { cache_mib: 1 } });
  const [a, b, c, huge] = await Promise.all([400, 400, 400, 1100].map((kib) => upload(randomBytes(kib * 1024))));
  for (const image of [a, b, a, c, huge]) {
    t.regex((await lab.sh("sha256sum in/image", { files: { image } })).stdout, new RegExp(image.sha256));
  }
  t.deepEqual(readdirSync(join(lab.stateDir, "cache")).sort(), [a.sha256, c.sha256].sort());
});

test("any ordinary name works for an input or an output", async (t) => {
  const lab = await newLab(t, server);
  const names = ["2027-01-02T10:00:00.log", "C:x", "a\\b", "...", "what?*", "é 日本.txt", "-x/a:b/c"];
  const files = { image: await upload("in", "app-10:00.hex") };
  t.is(files.image.filename, "app-10:00.hex");
  const script = 'ls in; cd out; mkdir -p ./-x/a:b; for name; do printf "%s\\n" "$name" > "./$name"; done';
  const ended = await lab.run("exec", { files, params: { argv: ["sh", "-c", script, "sh", ...names] } });
  t.like(ended, { state: "succeeded", stdout: "image.hex\n", remarks: "" });
  const out = tempDir();
  await server.admin.download(ended.task, out);
  for (const name of names) t.is(readFileSync(join(out, name), "utf8"), `${name}\n`);
});

test("an output whose name is no text is kept under an escaped one", async (t) => {
  const lab = await newLab(t, server);
  const ended = await lab.sh(String.raw`cd out; touch "$(printf 'e\033[2J')" "$(printf 'caf\351')" '..\x'`);
  t.deepEqual(
    ended.files.map(({ path }) => path),
    ["%2E%2E%5Cx", "caf%E9", "e%1B[2J"],
  );
});

test("a name is changed for Windows only where Windows would refuse it", (t) => {
  const names = ["report.json", "10:00.log", "a\\b", "nul.txt", "nullable", "end.", "é%20"];
  t.deepEqual(names.map(portableName), [
    "report.json",
    "10%3A00.log",
    "a%5Cb",
    "%6Eul.txt",
    "nullable",
    "end%2E",
    "é%20",
  ]);
});

test("a link among the outputs is followed only within the task's folder, and the rest are remarked on", async (t) => {
  const lab = await newLab(t, server);
  const ended = await lab.sh(
    "echo built > app.bin; cd out; mkdir -p a/b; echo deep > a/b/c.txt; : > empty; ln -s ../app.bin latest; " +
      "ln -s ~/agent.yaml link; ln -s ~ folder; ln -s ../../journal.jsonl journal; mkfifo pipe; exit 1",
  );
  t.deepEqual(
    ended.files.map(({ path }) => path),
    ["a/b/c.txt", "empty", "latest"],
  );
  for (const name of ["link", "folder", "journal", "pipe"]) t.true(ended.remarks.includes(`"${name}" is left out`));
  const saved = await server.admin.download(ended.task, tempDir());
  t.deepEqual(
    saved.map((path) => readFileSync(path, "utf8")),
    ["deep\n", "", "built\n"],
  );

  const swapped = await lab.sh("rmdir out; ln -s ~ out");
  t.falsy(swapped.files?.length);
  t.regex(swapped.remarks, /replaced by a link/);
  t.truthy(lab.read("agent.yaml"));
});

test("outputs past a limit fail the task by name, and the others are kept", async (t) => {
  const lab = await newLab(t, server);
  const many = await lab.sh(`cd out; touch $(seq 0 ${limits.outputFiles})`);
  t.like(many, { state: "failed", cause: "action", files: { length: limits.outputFiles } });
  t.regex(many.message, /The output "\d+" cannot be kept: a task can have 1000/);
  const large = await lab.sh(`cd out; touch small; truncate -s ${limits.fileBytes + 1} huge.img`);
  t.like(large, { state: "failed", cause: "action", files: [{ path: "small" }] });
  t.regex(large.message, /"huge.img" cannot be kept: it is over the limit/);
  t.like(await lab.sh(`truncate -s ${limits.fileBytes + 1} out/huge.img; exit 3`), { exit_code: 3 });
});

test("a log past its limit keeps its start and its end, and says how much is missing", async (t) => {
  const lab = await newLab(t, server);
  const filler = limits.logBytes + 2 ** 24;
  const ended = await lab.sh(`echo first; head -c ${filler} /dev/zero; echo last`);
  t.is(ended.state, "succeeded");
  t.true(ended.stdout.startsWith("first\n") && ended.stdout.endsWith("last\n"));
  t.true(ended.stdout.length <= limits.logBytes);
  const [, missing] = /(\d+) bytes of the log are left out/.exec(ended.remarks);
  t.is(ended.stdout.length + Number(missing), filler + "first\nlast\n".length);
});

test("a disk that fills up costs only the middle of a long log, visibly", async (t) => {
  const lab = await newLab(t, server, { env: SURVIVE_SIZE_LIMIT });
  await finished(spawnProgram("prlimit", [`--pid=${lab.agent.child.pid}`, "--fsize=100000"]));
  const lines = (count) => Array.from({ length: count }, (_, index) => `${index + 1}\n`).join("");
  const whole = await lab.sh("seq 1 50000");
  t.true(whole.stdout === lines(50_000));
  const cut = await lab.sh("seq 1 500000");
  t.is(cut.state, "succeeded");
  const [start, end] = [cut.stdout.slice(0, -limits.logTailBytes), cut.stdout.slice(-limits.logTailBytes)];
  t.true(start.length > 2 ** 20 && lines(500_000).startsWith(start) && lines(500_000).endsWith(end));
  t.regex(cut.remarks, /cannot store more of this log.*bytes of the log are left out/s);
});
