import test from "ava";
import { createMachine } from "xstate";
import { runMuster, spawnMuster, until } from "../support/process.ts";
import { enrollHost, hostWithDevice, registerHost, tally } from "../support/raw-client.ts";
import { labOn } from "../support/raw-host.ts";
import { ownServer, sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "600"] });
const stdoutOf = async (...words) => (await server.cli(...words)).stdout;
const inspect = (reference) => server.admin.request("fleet/inspect", { reference });

test("inspect says why a task is stuck, and follows it to its device and to its end", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const [device_id] = host.ids;
  await server.admin.request("devices/quarantine", { device_id, reason: "smoke" });
  const { task_id } = await lab.submit();
  const [task, device] = await Promise.all([stdoutOf("inspect", task_id), stdoutOf("inspect", device_id)]);
  t.regex(
    task,
    /is queued\.\n {2}The devices that match are quarantined.*\nEvents that would move it: offer, cancel, expire\./,
  );
  t.regex(device, /is quarantined and online\.\n {2}It is quarantined \(smoke\)/);
  t.regex(device, /quarantine +enrolled -> quarantined +k_\w+ \(admin\) +smoke/);

  await server.admin.request("devices/release", { device_id });
  await host.work();
  t.like(await inspect(task_id), { states: ["succeeded"], accepts: [], diagnosis: [] });
  const { timeline } = await inspect(host.host_id);
  t.deepEqual(
    timeline.map(({ event }) => event),
    ["enroll", "connect", "enroll", "attach", "quarantine", "release", "lease", "end_lease"],
  );
});

test("a second quarantine says that it changed nothing, unless it gives a new reason", async (t) => {
  const { device_id, link } = await hostWithDevice(server);
  t.teardown(link.end);
  const quarantine = async (...flags) => (await server.cli("devices", "quarantine", device_id, ...flags)).stderr;
  t.is(await quarantine("--reason", "smoke"), "");
  t.is(await quarantine(), "muster: The device was already so, and did not change.\n");
  t.is(await quarantine("--reason", "fire"), "");
  const { device, timeline } = await inspect(device_id);
  t.is(device.quarantine.reason, "fire");
  t.like(timeline.slice(-2), [{ cause: "smoke" }, { cause: "fire" }]);
});

test("inspect exports the running machine, with the current states lit", async (t) => {
  const { host_id } = await enrollHost(server);
  const [mermaid, stately] = await Promise.all(
    ["--mermaid", "--stately"].map((flag) => stdoutOf("inspect", host_id, flag)),
  );
  t.regex(mermaid, /^stateDiagram-v2\n.*active --> draining: drain\n.*class active,offline current\n$/s);
  t.deepEqual(createMachine(JSON.parse(stately)).getStateNodeById("host.admission.pending").ownEvents, [
    "approve",
    "revoke",
  ]);
});

test("inspect refuses what is unknown, or could mean two things", async (t) => {
  const host = await hostWithDevice(server, { name: "twice" });
  t.teardown(host.link.end);
  await host.link.call("devices/enroll", { local_ref: "b", name: "twice", driver: { type: "serial" } });
  await t.throwsAsync(inspect("twice"), { code: "conflict" });
  await t.throwsAsync(inspect("nothing/there"), { code: "not_found" });
  t.is((await inspect("twice/twice")).kind, "device");
});

test("status names what needs attention, and a host's text stays text there and in inspect", async (t) => {
  const { host_id } = await registerHost(server, { name: "evil\u202eman" });
  await labOn(t, server).submit({ selector: "board=absent" });
  const [status, inspection] = await Promise.all([stdoutOf("status"), stdoutOf("inspect", host_id)]);
  t.regex(status, /^Hosts +1 pending/);
  t.regex(status, /that nothing can serve.* on board=absent +No enrolled device/s);
  for (const text of [status, inspection]) t.true(text.includes("evil\\u202eman") && !text.includes("\u202e"));
});

test("a simulated fleet is varied, takes no real work, survives a restart, and leaves nothing behind", async (t) => {
  const own = await ownServer(t, server);
  const lookalike = await enrollHost(own, {}, { labels: { pool: "simulated" } });
  const impostor = await enrollHost(own, { instance_id: "simulated-00000000-0" });
  const simulate = (...more) => spawnMuster(["simulate", "--profile", own.profilePath, ...more]);
  const status = () => own.admin.request("fleet/status", {});
  const simulation = simulate("--hosts", "10", "--devices", "2");
  t.teardown(() => simulation.stop("SIGKILL"));
  await simulation.waitFor("is ready");
  const { items } = await own.admin.request("devices/list", {});
  t.deepEqual(tally(items.map(({ labels, actions }) => `${labels.pool} ${actions}`)), {
    "simulated simulated-test": 20,
  });
  t.like(await status(), { hosts: { states: { pending: 1, draining: 1 } }, devices: { states: { quarantined: 1 } } });

  await own.stop();
  await own.start();
  await until(async () => (await status()).hosts.online === 9);
  const job = { action: "simulated-test", selector: "pool=simulated" };
  const tasks = await Promise.all([own.admin.run(job), own.admin.run({ ...job, params: { fail: "yes" } })]);
  t.deepEqual(
    tasks.map(({ state }) => state),
    ["succeeded", "failed"],
  );
  t.is(await simulation.stop("SIGINT"), 0);

  const killed = simulate("--hosts", "3");
  await killed.waitFor("is ready");
  await killed.stop("SIGKILL");
  t.regex((await own.cli("simulate", "--remove")).stdout, /: 3\.\n$/);
  const left = (await own.admin.request("hosts/list", {})).items.map(({ host_id, state }) => `${host_id} ${state}`);
  t.deepEqual(left, [`${lookalike.host_id} active`, `${impostor.host_id} active`].sort());
  t.deepEqual(await Promise.all(["devices", "tokens"].map((name) => own.db.collection(name).countDocuments())), [0, 2]);
});

test("completion offers commands, flags and choices from the command tree", async (t) => {
  const cases = [
    [["ke"], ["keys"]],
    [
      ["key", "re"],
      ["revoke", "recover"],
    ],
    [["keys", "create", "--ro"], ["--role"]],
    [["keys", "create", "--role", "=", "r"], ["runner"]],
    [["watch", "--json", "d"], ["devices"]],
    [["hosts", "--profile", "_"], []],
  ];
  const offered = async (words) => (await runMuster(["__complete", "--", ...words])).stdout.match(/^[^\t\n]+/gm) ?? [];
  t.deepEqual(
    await Promise.all(cases.map(([words]) => offered(words))),
    cases.map(([, expected]) => expected),
  );
});
