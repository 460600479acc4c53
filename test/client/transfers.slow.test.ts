import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import test from "ava";
import { connect } from "../../client/index.ts";
import { tempDir, until } from "../support/process.ts";
import { digestOf } from "../support/raw-host.ts";
import { fileWith, newLab } from "../support/real-host.ts";
import { startShapedLink } from "../support/shaped-link.ts";
import { sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test);
const CRAWLING = { roundTripMs: 300, bitsPerSecond: 64_000 };

async function throughLink(t, shape) {
  const link = await startShapedLink(t, server, shape);
  const controller = await connect(link.profile());
  t.teardown(() => controller.close());
  return { link, controller };
}

test("a steady upload at 64 kbit/s is never called stalled, and is sent once", async (t) => {
  const { link, controller } = await throughLink(t, CRAWLING);
  const content = randomBytes(500_000);
  const onRetry = (error) => t.fail(error.message);
  t.like(await controller.upload(fileWith(content), { onRetry }), digestOf(content));
  t.true(link.bytes.up < 1.1 * content.length, `${link.bytes.up} bytes`);
});

test("a task keeps a short lease while its input, log and output fill a link of 64 kbit/s", async (t) => {
  const lab = await newLab(t, server, { link: await startShapedLink(t, server, CRAWLING) });
  const image = await server.admin.upload(fileWith(randomBytes(120_000)));
  const script = "head -c 80000 /dev/urandom | tee out/dump | base64";
  const task = await lab.start(script, { files: { image }, lease_ms: 20_000 });
  for await (const _ of server.admin.logs(task.task_id, { follow: true }));
  const ended = await lab.ended(task);
  t.like(ended, { state: "succeeded", remarks: "", upload_error: undefined });
  const [path] = await server.admin.download(ended.task, tempDir());
  t.true(readFileSync(path).equals(Buffer.from(ended.stdout, "base64")));
});

test("an upload outlasts forgotten flows, and resets that are further apart than its patience", async (t) => {
  const { link, controller } = await throughLink(t, { bitsPerSecond: 1e6 });
  const content = randomBytes(4_000_000);
  const uploaded = controller.upload(fileWith(content), { retryMs: 10_000 });
  for (const [bytes, fault] of [
    [300_000, link.cut],
    [2_500_000, link.cut],
    [3_500_000, link.forgetFlows],
  ]) {
    await until(() => link.bytes.up > bytes, `${bytes} bytes`, 120_000);
    fault();
  }
  t.like(await uploaded, digestOf(content));
  t.true(link.bytes.up < 1.15 * content.length, `${link.bytes.up} bytes`);
});
