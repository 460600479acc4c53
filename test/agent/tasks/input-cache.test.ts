import { createHash, randomBytes } from "node:crypto";
import { readdirSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { InputCache } from "../../../agent/tasks/input-cache.ts";
import { tempDir } from "../../support/process.ts";

function fileOf(kib) {
  const content = randomBytes(kib * 1024);
  return { content, size: content.length, sha256: createHash("sha256").update(content).digest("hex") };
}

/** A cache of 1 MiB. `provide` calls `midway` once the download is on disk, and before it is moved into place. */
function newCache() {
  const root = tempDir();
  const folder = join(root, "cache");
  const cache = new InputCache(folder, () => 1024 * 1024);
  const provide = (file, midway = async () => {}) => {
    const download = async ({ partialPath, path }) => {
      writeFileSync(partialPath, file.content);
      await midway();
      renameSync(partialPath, path);
    };
    return cache.provide(file, join(root, file.sha256), download, new AbortController().signal);
  };
  return { cache, provide, names: () => readdirSync(folder).sort() };
}

test("a download under way evicts nothing while the disk has room", async (t) => {
  const { cache, provide, names } = newCache();
  const [a, b, small, huge] = [400, 400, 10, 1100].map(fileOf);
  await provide(a);
  await provide(b);
  await provide(huge, async () => {
    await cache.makeRoom();
    await provide(small);
  });
  t.deepEqual(names(), [a, b, small].map(({ sha256 }) => sha256).sort());
});

test("a failed download that left more than the cache holds is evicted, and nothing else is", async (t) => {
  const { cache, provide, names } = newCache();
  const older = fileOf(400);
  await provide(older);
  const broken = provide(fileOf(1100), async () => {
    await cache.makeRoom();
    throw new Error("the link broke");
  });
  await t.throwsAsync(broken, { message: "the link broke" });
  await cache.makeRoom();
  t.deepEqual(names(), [older.sha256]);
});
