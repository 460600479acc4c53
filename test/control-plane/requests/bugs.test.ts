import test from "ava";
import { occurrences } from "../../support/agent.ts";
import { runMuster, until } from "../../support/process.ts";
import { asController, board, hostWithDevice, join, newIdentity, newToken, times } from "../../support/raw-client.ts";
import { newLab } from "../../support/real-host.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const shared = await sharedServer(test);
const STACK = '"stack":';

/** Makes MongoDB refuse, as faulty, each write whose result does not fit. That stands for a bug in the server. */
const allowOnly = (server, collMod, validator) => server.db.command({ collMod, validator });

async function post(server, path, { key_id, secret }, init = {}) {
  const headers = { authorization: `Bearer ${key_id}.${secret}` };
  const response = await fetch(`http://127.0.0.1:${server.httpPort}${path}`, { method: "POST", headers, ...init });
  return { status: response.status, ...(await response.json()) };
}

test("a bug is `internal` to a controller by every way in, and its stack is logged once", async (t) => {
  const server = await ownServer(t, shared);
  const { host_id } = await hostWithDevice(server);
  await server.db.collection("hosts").updateOne({ _id: host_id }, { $set: { created_at: null } });
  const operator = await asController(server);
  t.teardown(operator.end);

  for (const { error } of await times(5, () => operator.ask("hosts/list"))) {
    t.like(error, { code: "internal", retry_after_ms: undefined });
  }
  t.like(await post(server, "/v1/hosts/list", server.admin.profile), { status: 500, error: { code: "internal" } });
  await t.throwsAsync(server.admin.request("hosts/list", {}, { retryMs: Infinity }), { code: "internal" });
  await t.throwsAsync(server.admin.watch(["hosts"]).next(), { code: "internal" });
  t.is((await server.cli("hosts", "list")).code, 1);
  t.is(occurrences(server.process.output(), STACK), 1);
  t.notRegex(server.process.output(), /MongoDB is not answering/);
});

test("a host hears of a bug by a flag beside a code that every agent knows", async (t) => {
  const server = await ownServer(t, shared);
  const { link } = await hostWithDevice(server);
  t.teardown(link.end);
  const { token } = await newToken(server);
  await allowOnly(server, "devices", { local_ref: "usb-1" });
  await allowOnly(server, "hosts", { name: { $ne: "unlucky" } });
  const error = { code: "unavailable", internal: true };
  t.like(await link.ask("devices/enroll", board("usb-2")), { error });
  t.like(await join(server, "enroll", { ...newIdentity(), token, name: "unlucky" }), { error });
});

test("an agent keeps a finished attempt's result through the server's bug", async (t) => {
  const server = await ownServer(t, shared);
  const lab = await newLab(t, server);
  await allowOnly(server, "tasks", { state: { $ne: "succeeded" } });
  const task = await lab.start("echo done");
  await until(() => server.process.output().includes(STACK));
  await allowOnly(server, "tasks", {});
  t.like(await lab.ended(task), { state: "succeeded", stdout: "done\n" });
});

test("a crash logs its stack, and does not exit like a failed test", async (t) => {
  const crash = "process.once('beforeExit',()=>Promise.reject(TypeError('unhandled')))";
  const { code, stderr } = await runMuster(["--version"], {
    env: { NODE_OPTIONS: `--import=data:text/javascript,${crash}` },
  });
  t.is(code, 125);
  t.regex(stderr, /hit a bug.*\nTypeError: unhandled\n +at /);
});
