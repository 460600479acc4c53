import test from "ava";
import { formatProfile } from "../../../client/profile.ts";
import { asKey, bearer, httpUrl, newKey, post } from "../../support/callers.ts";
import { runMuster, spawnMuster, until } from "../../support/process.ts";
import { codeOf } from "../../support/raw-client.ts";
import { labOn, sha256Of, upload } from "../../support/raw-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "600"] });
const withKey = (key) => ({ env: { MUSTER_PROFILE: formatProfile(key) } });
const inPool = (pool) => ({ terms: { labels: { pool } } });
const label = (device_id, pool) => server.admin.request("devices/label", { device_id, set: { pool } });

test("no selector takes a confined key outside its pools", async (t) => {
  const key = await newKey(server, "runner", ["a", "b"]);
  const outcomeOf = async (selector) => codeOf(await post(server, key, "tasks/submit", { action: "x", selector }));
  for (const selector of ["", "pool", "!pool", "pool!=a", "pool=c", "pool in (a,c)", "pool notin (c)", "pool=*"]) {
    t.is(await outcomeOf(selector), "forbidden", selector);
  }
  for (const selector of ["pool=a", "pool in (a,b),board=x"]) t.is(await outcomeOf(selector), "ok", selector);
});

test("a confined key's subscription carries its own pools alone, in the snapshot and after", async (t) => {
  const lab = labOn(t, server);
  const [own, other] = [await lab.host(inPool("watched")), await lab.host(inPool("hidden"))];
  const link = await asKey(server, await newKey(server, "viewer", ["watched"]));
  t.teardown(link.end);
  await link.subscribe("muster/v1/fleet/#", `muster/v1/fleet/hosts/${other.host_id}`);
  await until(() => link.messages.some(({ topic }) => topic.endsWith("synced")));
  await server.admin.request("hosts/drain", { host_id: other.host_id });
  await lab.submit({ selector: "pool=hidden" });
  const { task_id } = await lab.submit({ selector: "pool=watched" });
  await until(() => link.messages.some(({ body }) => body.task_id === task_id));
  const heardOf = link.messages.map(({ topic }) => topic.split("/").at(-1));
  t.deepEqual(new Set(heardOf), new Set([own.host_id, own.ids[0], "synced", task_id]));
  t.like(await link.call("fleet/status"), {
    hosts: { online: 1 },
    devices: { online: 1 },
    tasks: { states: { queued: 1 } },
  });
});

test("a key with one device of a host can use it, and learns nothing of the host's other work", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host({ count: 2, device: { labels: { board: "lent" } }, ...inPool("owner") });
  const [lent, kept] = host.ids;
  const earlier = await lab.submit({ device_id: lent });
  const lease = await host.start(lent);
  await label(lent, "guest");
  const key = withKey(await newKey(server, "runner", ["guest"]));
  const commands = [
    ["devices", "list"],
    ["devices", "show", lent],
    ["inspect", lent],
    ["inspect", lent, "--json"],
    ["status"],
  ];
  for (const { code, stdout, stderr } of await Promise.all(commands.map((words) => runMuster(words, key)))) {
    t.is(code, 0, stderr);
    t.false(
      [kept, earlier.task_id].some((id) => stdout.includes(id)),
      stdout,
    );
  }
  await host.finish(lease);

  const run = spawnMuster(["run", lab.action, "--on", "board=lent"], key);
  await run.waitFor("Submitted");
  t.is(await host.claim(0, kept), null);
  await host.work();
  t.is(await run.exited, 0);
  const several = await runMuster(
    ["run", lab.action, "--on", "board=lent"],
    withKey(await newKey(server, "runner", ["guest", "x"])),
  );
  t.regex(several.stderr, /confined to these pools: guest, x\. It matches in the pool guest: use pool=guest/);
});

test("a task for a device is left behind when that device leaves the key's pool", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host(inPool("before"));
  const key = await newKey(server, "runner", ["before"]);
  t.true((await post(server, key, "tasks/submit", { action: lab.action, device_id: host.ids[0] })).ok);
  await label(host.ids[0], "after");
  t.is(await host.claim(), null);
});

test("a runner cancels its own tasks, and can neither read nor reuse another's files", async (t) => {
  const file = await upload(server, "firmware");
  const { task_id } = await labOn(t, server).submit({ files: { image: file } });
  const [runner, viewer] = [await newKey(server, "runner"), await newKey(server, "viewer")];
  const status = async (key, path, more) =>
    (await fetch(httpUrl(server, path), { headers: bearer(key), ...more })).status;
  const path = `/v1/tasks/${task_id}/files/${file.sha256}`;
  t.deepEqual(
    [await status(server.admin.profile, path), await status(runner, path), await status(viewer, path)],
    [200, 404, 404],
  );
  t.is(await status(viewer, `/v1/files/${sha256Of("x")}`, { method: "PUT", body: "x" }), 403);
  t.false((await post(server, runner, "tasks/submit", { action: "x", selector: "", files: { image: file } })).ok);
  const own = (await post(server, runner, "tasks/submit", { action: "x", selector: "" })).result;
  t.like(await post(server, runner, "tasks/cancel", own), { result: { state: "cancelled" } });
});
