import { randomBytes } from "node:crypto";
import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { connect } from "../../client/index.ts";
import { LARGEST_PIECE_BYTES, PAGE_BYTES } from "../../schemas/protocol/pieces.ts";
import { tempDir, until } from "../support/process.ts";
import { digestOf, http, labOn, logOf, upload } from "../support/raw-host.ts";
import { fileWith, newLab } from "../support/real-host.ts";
import { startShapedLink } from "../support/shaped-link.ts";
import { ownServer, sharedServer } from "../support/shared-server.ts";

const MIB = 2 ** 20;
const server = await sharedServer(test);
const inserted = (content, at) => Buffer.concat([content.subarray(0, at), randomBytes(1024), content.subarray(at)]);

async function throughLink(t, shape = {}, of = server) {
  const link = await startShapedLink(t, of, shape);
  const controller = await connect(link.profile());
  t.teardown(() => controller.close());
  return { link, controller };
}

async function bytesOn({ bytes }, work) {
  const before = bytes.up + bytes.down;
  await work();
  return bytes.up + bytes.down - before;
}

/** A finished task whose host produced this as `image`. */
async function producing(t, content, of = server) {
  const lab = labOn(t, of);
  const host = await lab.host();
  const task = await lab.submit();
  const lease = await host.start();
  const files = [{ path: "image", ...(await upload(of, content, host, lease)) }];
  await host.link.call("result", { ...lease, outcome: "succeeded", files });
  return lab.reaches(task, "succeeded");
}

test("an image that differs a little from the last costs little, on both hops and in both directions", async (t) => {
  const [{ link: near, controller }, far] = [await throughLink(t), await startShapedLink(t, server)];
  const lab = await newLab(t, server, { link: far });
  const out = tempDir();
  async function roundTrip(content) {
    const image = await controller.upload(fileWith(content));
    await controller.download((await lab.sh("cp in/image out/", { files: { image } })).task, out);
    t.true(readFileSync(join(out, "image")).equals(content));
  }
  const first = Buffer.concat([randomBytes(5 * MIB), Buffer.alloc(5 * MIB), Buffer.from("text ".repeat(MIB / 4))]);
  await roundTrip(first);
  for (const { bytes } of [near, far]) t.true(Math.max(bytes.up, bytes.down) < 5.3 * MIB, JSON.stringify(bytes));
  let onFar = 0;
  const onNear = await bytesOn(near, async () => (onFar = await bytesOn(far, () => roundTrip(inserted(first, MIB)))));
  t.true(Math.max(onNear, onFar) < 0.6 * MIB, `${onNear} and ${onFar} bytes`);
  t.deepEqual(readdirSync(out), ["image"]);
});

test("300 tiny outputs share a few connections and requests", async (t) => {
  const [{ link: near, controller }, far] = [await throughLink(t), await startShapedLink(t, server)];
  const lab = await newLab(t, server, { link: far });
  const { task } = await lab.sh("for n in $(seq 300); do echo result $n > out/$n; done");
  const out = tempDir();
  const bytes = await bytesOn(near, () => controller.download(task, out));
  for (let n = 1; n <= 300; n++) t.is(readFileSync(join(out, `${n}`), "utf8"), `result ${n}\n`);
  t.true(bytes < 100_000, `${bytes} bytes`);
  // On a busy machine, checks that the server is alive open a few more.
  t.true(near.connections + far.connections < 30, `${near.connections} and ${far.connections} connections`);
});

test("files whose sizes are near the end of a page arrive whole", async (t) => {
  for (const size of [PAGE_BYTES, PAGE_BYTES + 1, PAGE_BYTES + LARGEST_PIECE_BYTES + 1]) {
    const content = Buffer.concat([randomBytes(100_000), Buffer.alloc(size - 100_000)]);
    t.like(await server.admin.upload(fileWith(content)), digestOf(content));
    const [path] = await server.admin.download(await producing(t, content), tempDir());
    t.true(readFileSync(path).equals(content), `${size} bytes`);
  }
});

for (const direction of ["up", "down"]) {
  test(`a file goes ${direction} through any number of cuts, and each repeats about a piece`, async (t) => {
    const content = randomBytes(3 * MIB);
    const task = direction === "down" && (await producing(t, content));
    const { link, controller } = await throughLink(t, { bitsPerSecond: 8e6 });
    let [cuts, cutAt] = [0, 0];
    const cutter = setInterval(() => {
      if (link.bytes[direction] < cutAt + 400_000) return;
      [cuts, cutAt] = [cuts + 1, link.bytes[direction]];
      link.cut();
    }, 10);
    t.teardown(() => clearInterval(cutter));
    if (task) t.true(readFileSync((await controller.download(task, tempDir()))[0]).equals(content));
    else t.like(await controller.upload(fileWith(content)), digestOf(content));
    const repeated = link.bytes[direction] - content.length;
    t.true(cuts >= 2 && repeated < (cuts + 1) * 2 * LARGEST_PIECE_BYTES, `${repeated} bytes for ${cuts} cuts`);
  });
}

test("an upload goes on where it was, in another client and after the server was killed", async (t) => {
  const own = await ownServer(t, server);
  const content = randomBytes(10 * MIB);
  const path = fileWith(content);
  const stop = new AbortController();
  const onProgress = ({ bytes }) => bytes > 6 * MIB && stop.abort(new Error("stopped"));
  const first = await throughLink(t, { bitsPerSecond: 40e6 }, own);
  await t.throwsAsync(first.controller.upload(path, { signal: stop.signal, onProgress }));
  await own.stop("SIGKILL");
  await own.start();
  const { link, controller } = await throughLink(t, {}, own);
  const image = await controller.upload(path);
  t.true(link.bytes.up < 4.2 * MIB, `${link.bytes.up} bytes`);
  const { task_id } = await labOn(t, own).submit({ files: { image } });
  const response = await http(own, "GET", `/v1/tasks/${task_id}/files/${image.sha256}`);
  t.true(content.equals(Buffer.from(await response.arrayBuffer())));
});

test("a download goes on where an earlier one stopped, and trusts nothing that it left", async (t) => {
  const content = randomBytes(6 * MIB);
  const [task, out] = [await producing(t, content), tempDir()];
  const { link, controller } = await throughLink(t, { bitsPerSecond: 40e6 });
  const stop = new AbortController();
  const onProgress = ({ bytes }) => bytes > 3 * MIB && stop.abort(new Error("stopped"));
  await t.throwsAsync(controller.download(task, out, { signal: stop.signal, onProgress }));
  const [partial] = readdirSync(out);
  t.regex(partial, /^\.muster-/);
  writeFileSync(join(out, partial), "damage", { flag: "r+" });
  t.true((await bytesOn(link, () => controller.download(task, out))) < 3.2 * MIB);
  t.true(readFileSync(join(out, "image")).equals(content));
  t.deepEqual(readdirSync(out), ["image"]);
});

test("downloads of one file into one folder at once all succeed", async (t) => {
  const content = randomBytes(5 * MIB);
  const [task, out] = [await producing(t, content), tempDir()];
  await Promise.all([1, 2, 3].map(() => server.admin.download(task, out)));
  t.true(readFileSync(join(out, "image")).equals(content));
  t.deepEqual(readdirSync(out), ["image"]);
});

test("an input's download goes on after the agent was killed", async (t) => {
  const link = await startShapedLink(t, server, { bitsPerSecond: 8e6 });
  const lab = await newLab(t, server, { link });
  const image = await server.admin.upload(fileWith(randomBytes(4 * MIB)));
  const task = await lab.start("true", { files: { image } });
  const partial = join(lab.stateDir, "cache", `${image.sha256}.part`);
  await until(() => statSync(partial, { throwIfNoEntry: false })?.size > 2 * MIB);
  await lab.agent.stop("SIGKILL");
  link.bitsPerSecond = Infinity;
  await lab.launch().online();
  await lab.ended(task);
  t.regex((await lab.sh("sha256sum in/image", { files: { image } })).stdout, new RegExp(image.sha256));
  t.true(link.bytes.down < 5.5 * MIB, `${link.bytes.down} bytes`);
});

test("a log crosses both hops compressed, and arrives exactly", async (t) => {
  const [{ link: near, controller }, far] = [await throughLink(t), await startShapedLink(t, server)];
  const lab = await newLab(t, server, { link: far });
  const task = await lab.start("seq 400000");
  const log = await logOf({ admin: controller }, task, { follow: true });
  t.true(log === Array.from({ length: 400_000 }, (_, index) => `${index + 1}\n`).join(""));
  t.true(Math.max(near.bytes.down, far.bytes.up) < 0.6 * log.length, `${near.bytes.down} and ${far.bytes.up} bytes`);
});
