import { randomBytes } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { connect } from "../../../client/index.ts";
import { bearer, httpUrl } from "../../support/callers.ts";
import { newKey } from "../../support/consoles.ts";
import { testWithMounts as test } from "../../support/deploy.ts";
import { finished, freePort, runMuster, tempDir, until } from "../../support/process.ts";
import { times } from "../../support/raw-client.ts";
import { http, labOn, sha256Of } from "../../support/raw-host.ts";
import { fileWith } from "../../support/real-host.ts";
import { MIB, smallDisk } from "../../support/small-disk.ts";

/** A server whose private mongod is on the disk. With `logOnDisk`, so is its output. */
async function serverOn(t, disk, { logOnDisk = false } = {}) {
  const [port, httpPort] = [await freePort(), await freePort()];
  const dataDir = join(disk.path, "data");
  const server = {
    dataDir,
    httpPort,
    admin: undefined,
    process: undefined,
    profilePath: "",
    launch() {
      const argv = disk.musterCommand([
        "server",
        "--data-dir",
        dataDir,
        "--port",
        `${port}`,
        "--http-port",
        `${httpPort}`,
      ]);
      server.process = disk.spawn(logOnDisk ? ["sh", "-c", 'exec "$@" >> "$0/log" 2>&1', disk.path, ...argv] : argv);
      t.teardown(() => server.process.stop());
      return server.process;
    },
    async start() {
      server.launch();
      await until(async () => existsSync(disk.outside("data/admin.json")) && (await server.isReady()));
      server.profilePath = fileWith(readFileSync(disk.outside("data/admin.json")));
      server.admin = await connect(server.profilePath);
      t.teardown(() => server.admin.close());
      return server;
    },
    isReady: () =>
      fetch(httpUrl(server, "/readyz")).then(
        ({ ok }) => ok,
        () => false,
      ),
    cli: (...words) => runMuster([...words, "--profile", server.profilePath]),
    backUp: () => finished(disk.spawn(disk.musterCommand(["backup", join(tempDir(), "fleet"), "--data-dir", dataDir]))),
    put: (body) => http(server, "PUT", `/v1/files/${sha256Of(body)}`, { body }),
    async metric(name) {
      const text = await (await fetch(httpUrl(server, "/metrics"), { headers: bearer(server.admin.profile) })).text();
      return Number(new RegExp(`^muster_${name} (.*)`, "m").exec(text)?.[1]);
    },
    killMongod: () =>
      process.kill(Number(readFileSync(disk.outside("data/mongodb/data/mongod.lock"), "utf8")), "SIGKILL"),
  };
  return server;
}

test("uploads that cannot fit, alone or together, are refused, and the fleet's records still have room", async (t) => {
  const disk = await smallDisk(t, 260);
  const server = await (await serverOn(t, disk)).start();
  const run = await server.cli(
    "run",
    "flash",
    "--on",
    "a=b",
    "--wait",
    "1m",
    "--file",
    `image=${fileWith(randomBytes(150 * MIB))}`,
  );
  t.regex(run.stderr, new RegExp(`no room for .*the disk of ${server.dataDir}`));
  const tooLarge = await server.put(randomBytes(150 * MIB));
  t.is(tooLarge.status, 409);
  const { message } = (await tooLarge.json()).error;
  t.regex(message, new RegExp(`no room for 150 MiB.*the disk of ${server.dataDir} on .* free.*Free some space`));

  const bodies = Array.from({ length: 8 }, () => randomBytes(25 * MIB));
  const statuses = await Promise.all(bodies.map(async (body) => (await server.put(body)).status));
  t.deepEqual([...new Set(statuses)].sort(), [200, 409]);
  await until(async () => (await server.put(randomBytes(8 * MIB))).status === 409);
  t.true(disk.freeBytes() > 8 * MIB, `${disk.freeBytes()}`);
  t.true((await server.metric("disk_room_bytes")) < (await server.metric("disk_reserve_bytes")));
  t.regex(
    (await server.cli("status")).stdout,
    /1 server short of disk space:\n.*the disk of .* is kept for the fleet's/,
  );
  t.truthy((await server.admin.request("tokens/create", {})).token);
  t.is((await server.backUp()).code, 0);
  t.notRegex(server.process.output(), /stopped unexpectedly/);
});

test("a disk that something else fills is named, the fleet goes on from its spare space, and nothing is lost", async (t) => {
  const disk = await smallDisk(t, 420);
  const server = await (await serverOn(t, disk, { logOnDisk: true })).start();
  await until(() => existsSync(disk.outside("data/mongodb/spare-space")));
  const { token_id } = await server.admin.request("tokens/create", {});
  disk.fill();
  await until(async () => /Uploads are refused: the disk of/.test((await server.cli("status")).stdout));
  t.is((await server.put(randomBytes(MIB))).status, 409);
  server.killMongod();
  await until(async () => !existsSync(disk.outside("data/mongodb/spare-space")) && (await server.isReady()));
  t.is((await server.backUp()).code, 0);
  t.like(await server.admin.request("tokens/resolve", { reference: token_id }, { retryMs: 30_000 }), { token_id });
  disk.free();
  await until(async () => (await server.put(randomBytes(MIB))).ok);
  t.regex((await server.cli("status")).stdout, /Nothing needs attention/);
});

test("while a full disk keeps MongoDB down every command says so, and the server recovers by itself", async (t) => {
  const disk = await smallDisk(t, 260);
  const server = await (await serverOn(t, disk)).start();
  await server.metric("database_up");
  const create = () => server.admin.request("tokens/create", {});
  const stored = (await times(20, create)).map(({ token_id }) => token_id);
  disk.keepFull();
  // Left alone, mongod would abort at its next checkpoint, up to a minute from now.
  server.killMongod();
  const refusal = await t.throwsAsync(create());
  t.regex(refusal.message, /the disk of .* is full/);
  await server.process.waitFor(/The disk of .* is full.*goes on by itself/);
  const [status, backup] = await Promise.all([server.cli("status"), server.backUp()]);
  t.regex(status.stderr, /Its disk is full/);
  t.regex(backup.stderr, /The disk of .* is full/);
  t.true((await server.metric("disk_free_bytes")) < MIB);

  await server.process.stop();
  t.regex((await server.backUp()).stderr, /The disk of .* is full/);
  await server.launch().waitFor(/The disk of .* is full.*goes on by itself/);
  disk.free();
  await server.process.waitFor("is ready");
  const known = [];
  for await (const { token_id } of server.admin.list("tokens/list", {})) known.push(token_id);
  t.deepEqual(
    stored.filter((id) => !known.includes(id)),
    [],
  );
});

test("one key's logs stop at its share, which leaves room for another key's, and for the start of its own", async (t) => {
  const disk = await smallDisk(t, 260);
  const started = await (await serverOn(t, disk)).start();
  const { urls, ca } = started.admin.profile;
  const server = { ...started, url: urls[0], controllerUrl: urls[0], ca };
  const lab = labOn(t, server);
  const host = await lab.host();
  const { client } = await newKey(t, server, "flooder");
  const noise = () => ({ stream: "stdout", data: randomBytes(MIB / 2).toString("base64") });
  /** Resolves with how much was stored, and the refusal if there was one. */
  async function logAs(submitter, mostBytes) {
    await submitter.request("tasks/submit", { action: lab.action, selector: "" });
    const lease = await host.start();
    let [offset, error] = [0, undefined];
    while (offset < mostBytes && !error) {
      const reply = await host.link.ask("log", { ...lease, offset, parts: [noise()] });
      [offset, error] = [reply.result?.offset ?? offset, reply.error];
    }
    await host.finish(lease);
    return { offset, error };
  }
  const { error } = await until(async () => {
    const logged = await logAs(client, 60 * MIB);
    return logged.error && logged;
  });
  t.regex(error.message, /The files and logs of k_\w+ take .* would pass its share/);
  t.true((await logAs(client, 1)).offset > 0);
  t.deepEqual(await logAs(server.admin, 4 * MIB), { offset: 4 * MIB, error: undefined });
});
