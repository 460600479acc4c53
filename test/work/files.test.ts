import { randomBytes } from "node:crypto";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { limits } from "../../schemas/limits.ts";
import { SURVIVE_SIZE_LIMIT } from "../support/agent.ts";
import { finished, spawnProgram, tempDir } from "../support/process.ts";
import { sharedServer } from "../support/shared-server.ts";
import { fileWith, newLab } from "./lab.ts";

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

  const chunks = (await server.db.collections()).find(({ collectionName }) => collectionName.endsWith(".chunks"));
  t.is(
    (await chunks.updateOne({ data: Buffer.from("good") }, { $set: { data: Buffer.from("rot!") } })).modifiedCount,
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

test("outputs are regular files only, and whatever is left out is remarked on", async (t) => {
  const lab = await newLab(t, server);
  const ended = await lab.sh(
    "cd out; mkdir -p a/b; echo deep > a/b/c.txt; : > empty; ln -s ~/agent.yaml link; ln -s ~ folder; mkfifo pipe; " +
      "touch 'c:d' \"$(printf 'e\\033[2J')\"; exit 1",
  );
  t.deepEqual(
    ended.files.map(({ path }) => path),
    ["a/b/c.txt", "empty"],
  );
  for (const name of ["link", "folder", "pipe", "c:d", "e\\u001b[2J"])
    t.true(ended.remarks.includes(`"${name}" is left out`));
  const [deep] = await server.admin.download(ended.task, tempDir());
  t.is(readFileSync(deep, "utf8"), "deep\n");

  const swapped = await lab.sh("rmdir out; ln -s ~ out");
  t.falsy(swapped.files?.length);
  t.regex(swapped.remarks, /replaced by a link/);
  t.truthy(lab.read("agent.yaml"));
});

test("outputs past the limit are remarked on", async (t) => {
  const lab = await newLab(t, server);
  const ended = await lab.sh(`cd out; touch $(seq 0 ${limits.outputFiles})`);
  t.is(ended.files.length, limits.outputFiles);
  t.regex(ended.remarks, /Only 1000 output files are kept/);
});

test("an action that prints past the log's limit is not held up, and the log ends with a mark", async (t) => {
  const lab = await newLab(t, server);
  const ended = await lab.sh(`head -c ${limits.logBytes + 2 ** 24} /dev/zero; stat -c %s ../log > ~/spooled`);
  t.is(ended.state, "succeeded");
  t.is(ended.stdout.length, limits.logBytes);
  t.regex(ended.remarks, /stops here/);
  t.true(Number(lab.read("spooled")) < limits.logBytes * 1.01);
});

test("a disk that fills up costs only the end of a long log, visibly", async (t) => {
  const lab = await newLab(t, server, { env: SURVIVE_SIZE_LIMIT });
  await finished(spawnProgram("prlimit", [`--pid=${lab.agent.child.pid}`, "--fsize=100000"]));
  const lines = (count) => Array.from({ length: count }, (_, index) => `${index + 1}\n`).join("");
  const whole = await lab.sh("seq 1 50000");
  t.true(whole.stdout === lines(50_000));
  const cut = await lab.sh("seq 1 500000");
  t.is(cut.state, "succeeded");
  t.true(cut.stdout.length > 2 ** 20 && lines(500_000).startsWith(cut.stdout));
  t.regex(cut.remarks, /rest of this log is lost/);
});
