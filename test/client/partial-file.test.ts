import { randomBytes } from "node:crypto";
import { rmSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { PartialFile } from "../../client/files/partial-file.ts";
import { cutPage } from "../../system/pieces/chunking.ts";
import { tempDir } from "../support/process.ts";
import { digestOf } from "../support/raw-host.ts";

const content = randomBytes(100_000);
const page = cutPage(content, 0);
const newFile = () => new PartialFile({ ...digestOf(content), path: join(tempDir(), "image") });
const takenAway = { message: /taken away/ };

test("a page that was written to a copy that has since gone does not count as downloaded", async (t) => {
  const file = newFile();
  await file.write(page, page.pieces);
  rmSync(file.path);
  await t.throwsAsync(file.load({ ...page, data: Buffer.alloc(content.length) }), takenAway);
  await t.throwsAsync(file.advance(page), takenAway);
  file.resume();
  t.is(file.offset, 0);
  await t.notThrowsAsync(file.write(page, page.pieces));
});

test("a download that was resumed and then emptied is not saved as zeros", async (t) => {
  const file = newFile();
  writeFileSync(file.path, content);
  t.deepEqual(await file.load(page), []);
  await file.advance(page);
  truncateSync(file.path);
  await t.throwsAsync(file.finish(), takenAway);
});
