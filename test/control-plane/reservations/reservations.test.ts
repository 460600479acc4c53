import test from "ava";
import { newKey, RESERVE, rawStream, watched } from "../../support/consoles.ts";
import { spawnMuster, until } from "../../support/process.ts";
import { awaiting, EXEC, isRunning, newLab, sh } from "../../support/real-host.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const server = await sharedServer(test);
const exec = (script) => ({ action: "exec", params: { argv: sh(script) } });
const reserveOn = (lab, client = server.admin, terms = {}) => client.reserve({ device_id: lab.deviceId, ...terms });
const taskOf = (lab, { id }) => lab.ended({ task_id: id });

test.serial("a reservation takes its turn in the queue, and a release is a success", async (t) => {
  const lab = await newLab(t, server);
  const alice = await newKey(t, server, "alice");
  const first = await reserveOn(lab, alice.client, { for_ms: 600_000 });
  const ci = await lab.start("true");
  const reasons = [];
  const second = server.admin.reserve({ device_id: lab.deviceId }, { onWaiting: (why) => reasons.push(why.message) });
  await until(() => reasons.length > 0);
  t.true(reasons[0].includes(`${alice.name} (${alice.id}) holds board until ${first.info.ends_at}`));
  t.is((await lab.get(ci)).waiting.message, reasons[0]);

  await first.release();
  await first.release();
  const next = await second;
  t.is((await lab.get(ci)).state, "succeeded");
  t.like(await taskOf(lab, first), { state: "succeeded", cause: null });
  await t.throwsAsync(next.extend(1000), { code: "conflict" });
  await next.release();
});

test.serial("runs go one at a time inside a reservation, within its hooks, and end with it", async (t) => {
  const hooks = [{ before: sh("echo before >> ~/order"), after: sh("echo after >> ~/order") }];
  const lab = await newLab(t, server, { config: { hooks } });
  const board = await reserveOn(lab);
  const inside = (script) => lab.start(script, { reservation: board.id });
  const first = await inside(`echo one >> ~/order; ${awaiting("go")}; echo done >> ~/order`);
  const second = await inside("echo two >> ~/order; echo $$ > ~/pid; exec sleep 600");
  const third = await inside("echo three >> ~/order");
  await until(() => lab.read("order").includes("one"));
  t.is((await lab.get(second)).state, "queued");
  const held = await server.db.collection("tasks").findOne({ _id: first.task_id });
  const twice = server.db
    .collection("tasks")
    .updateOne({ _id: second.task_id }, { $set: { held_devices: held.held_devices } });
  await t.throwsAsync(twice, { code: 11_000 });
  lab.touch("go");
  const pid = await lab.pid();

  await board.release();
  t.is((await taskOf(lab, board)).state, "succeeded");
  t.false(isRunning(pid));
  const states = await Promise.all([first, second, third].map(async (task) => (await lab.ended(task)).state));
  t.deepEqual(states, ["succeeded", "cancelled", "cancelled"]);
  t.is(lab.read("order"), "before\none\ndone\ntwo\nafter\n");
  await t.throwsAsync(board.run(exec("true")), { code: "lease_lost", message: /was released/ });
});

test.serial("a device can be reserved only if its host says so, and an absent one is recovered inside", async (t) => {
  const machine = fakeMachine();
  machine.plug("1", hardware.stLink("P1"));
  const lab = await newLab(t, server, { machine, config: { devices: [] } });
  await t.throwsAsync(reserveOn(lab), { code: "not_found", message: /builtin: reserve/ });
  await t.throwsAsync(lab.submit("reserve"), { code: "invalid_request", message: /muster reserve/ });
  lab.save({ devices: [], actions: [RESERVE, { name: "power-on", run: ["true"], recovery: true }] });
  await until(async () => (await lab.device()).actions.includes("reserve"));

  const board = await reserveOn(lab);
  machine.unplug("1");
  t.is((await board.run({ action: "power-on", selector: "kind=probe" })).state, "succeeded");
  await t.throwsAsync(board.run({ action: "flash" }), { code: "not_found", message: /It has: reserve, power-on/ });
  await t.throwsAsync(board.run({ action: "power-on", selector: "kind=other" }), { code: "conflict" });
  await board.release();
});

test.serial("a fixed time can be extended, and ends the reservation when it runs out", async (t) => {
  const lab = await newLab(t, server);
  const board = await reserveOn(lab, server.admin, { for_ms: 600_000 });
  const { ends_at } = board.info;
  await board.extend(1000);
  t.is(board.info.ends_at, ends_at);
  await board.extend(1_200_000);
  t.true(Date.parse(board.info.ends_at) >= Date.parse(ends_at) + 600_000);
  await board.release();

  const brief = await reserveOn(lab, server.admin, { for_ms: 500 });
  t.regex((await brief.ended()).summary, /ran out of time/);
  t.is((await taskOf(lab, brief)).state, "succeeded");
});

test.serial("a killed client frees the board, and one that was still waiting never gets it", async (t) => {
  const lab = await newLab(t, server);
  const start = (...flags) =>
    spawnMuster(["reserve", lab.deviceId, "--lease", "2s", ...flags, "--profile", server.profilePath]);
  const holder = start();
  const [held] = await holder.waitFor(/t_\w+/);
  const waiter = start("--for", "1h");
  await waiter.waitFor("Waiting");
  const [, queued] = (await server.admin.request("reservations/list", {})).items.slice(-2);
  await waiter.stop("SIGKILL");
  t.like(await lab.ended(queued), { cause: "client_gone", attempts: [] });
  await holder.stop("SIGKILL");
  t.is((await lab.ended({ task_id: held })).cause, "client_gone");
  t.is((await lab.sh("true")).state, "succeeded");
});

test.serial("only the holder's key gets in, and an admin who takes the board back cuts it off", async (t) => {
  const lab = await newLab(t, server);
  const [alice, bob] = [await newKey(t, server, "alice"), await newKey(t, server, "bob")];
  const board = await reserveOn(lab, alice.client, { for_ms: 600_000 });
  const mine = await watched(board);
  mine.serial.write("alice's secret\n");
  await mine.serial.expect("secret");

  const refusal = { code: "forbidden", message: new RegExp(`alice.* holds board until ${board.info.ends_at}`) };
  for (const client of [bob.client, server.admin]) {
    const theirs = await client.reservation(board.id);
    for (const attempt of ["console", "release"]) await t.throwsAsync(theirs[attempt](), refusal);
    await t.throwsAsync(theirs.extend(1000), refusal);
    await t.throwsAsync(theirs.run(exec("true")), refusal);
    const { key_id, secret } = client.profile;
    for (const open of [{ type: "console", viewer: "v", offset: 0 }, { type: "forward" }]) {
      const direct = await rawStream(server, { key_id, secret, task_id: board.id, open });
      t.like(await direct.closed, { type: "end", code: "forbidden" });
      t.is(direct.messages.length, 1);
    }
  }
  const takeBack = { task_id: board.id, take_back: true };
  await t.throwsAsync(bob.client.request("reservations/release", takeBack), { code: "forbidden" });

  // With its host frozen, only the server can do the cutting.
  lab.agent.child.kill("SIGSTOP");
  await server.admin.request("reservations/release", takeBack);
  const reason = await mine.closed;
  lab.agent.child.kill("SIGCONT");
  t.is(reason.code, "lease_lost");
  t.regex(reason.message, /^admin\S* \(k_\w+\) took board back/);
  await t.throwsAsync(board.console(), { message: reason.message });
  t.is((await taskOf(lab, board)).state, "cancelled");

  const next = await watched(await reserveOn(lab, bob.client));
  await next.serial.expect("ready");
  next.serial.write("bob\n");
  await next.serial.expect("bob");
  t.false(next.text().includes("secret"));
});

test.serial("revoking the key or the host cuts a console, and a revoked key keeps no board", async (t) => {
  const lab = await newLab(t, server);
  const alice = await newKey(t, server, "alice");
  const board = await reserveOn(lab, alice.client, { for_ms: 3_600_000 });
  const queued = await alice.client.request("reservations/create", { device_id: lab.deviceId, for_ms: 3_600_000 });
  const { closed } = await watched(board);
  await server.admin.request("keys/revoke", { key_id: alice.id });
  t.is((await closed).code, "revoked");
  for (const task_id of [board.id, queued.task_id]) {
    t.regex((await server.admin.request("reservations/get", { task_id })).state, /^end(ing|ed)$/);
  }

  const own = await reserveOn(lab);
  const second = await watched(own);
  await server.admin.request("hosts/revoke", { host_id: lab.hostId });
  t.regex((await second.closed).message, /host has been revoked/);
  await own.release();
});

test.serial("a bad hello or command is refused with the reason, and harms no other viewer", async (t) => {
  const lab = await newLab(t, server);
  const board = await reserveOn(lab);
  const good = await watched(board);
  const { key_id, secret } = server.admin.profile;
  const hello = { key_id, secret, task_id: board.id, open: { type: "console", viewer: "v" } };
  const hellos = [
    ["{", "invalid_request"],
    [{ ...hello, secret: "x".repeat(5000) }, "invalid_request"],
    [{ ...hello, secret: "wrong" }, "invalid_token"],
    [{ ...hello, task_id: "t_none" }, "not_found"],
    [{ ...hello, open: { ...hello.open, port: "if9" } }, "not_found"],
    [{ ticket: "unknown" }, "not_found"],
  ];
  for (const [first, code] of hellos) t.like(await (await rawStream(server, first)).closed, { type: "end", code });
  for (const command of ["null", '{"type":"configure","settings":{"baud":-1}}']) {
    const stream = await rawStream(server, hello);
    await until(() => stream.messages.length > 0);
    stream.socket.send(command);
    t.like(await stream.closed, { type: "end", code: "invalid_request" });
  }
  good.serial.write("still here");
  await good.serial.expect("still here");
  await board.release();
});

test.serial("a dozen consoles hold a line at once and are closed together, and neither end warns", async (t) => {
  const lab = await newLab(t, server);
  const warnings = [];
  const warn = ({ message }) => warnings.push(message);
  process.on("warning", warn);
  t.teardown(() => process.off("warning", warn));
  const board = await reserveOn(lab);
  const consoles = await Promise.all(Array.from({ length: 12 }, () => board.console()));
  await Promise.all(consoles.map((serial) => serial.setLines({ dtr: false, hold_ms: 300 })));
  await board.release();
  t.deepEqual(warnings, []);
  t.notRegex(lab.agent.output(), /Warning/);
});

test.serial("a reservation and its console outlast a killed server, with no byte lost or repeated", async (t) => {
  const own = await ownServer(t, server);
  const lab = await newLab(t, own);
  const alice = await newKey(t, own, "alice");
  const board = await reserveOn(lab, alice.client, { for_ms: 600_000 });
  const { serial, text, notices } = await watched(board);
  await serial.expect("ready\r\n");
  const banner = text();
  let sent = "";
  const typing = setInterval(() => {
    serial.write(`${sent.length},`);
    sent += `${sent.length},`;
  }, 1);
  t.teardown(() => clearInterval(typing));
  await until(() => text().length > banner.length + 200);
  await own.stop("SIGKILL");
  await own.start();
  await until(() => notices.some(({ up }) => up));
  clearInterval(typing);
  serial.write("end");
  await until(() => text().endsWith("end"));
  t.is(text(), `${banner}${sent}end`);
  t.is((await board.run(exec("true"))).state, "succeeded");
  t.like(await own.admin.request("reservations/get", { task_id: board.id }), { ends_at: board.info.ends_at });
});

test.serial("an agent that is killed ends the reservation and its run, and cleans up once", async (t) => {
  const lab = await newLab(t, server, { config: { actions: [EXEC], hooks: [{ after: sh("echo after >> ~/order") }] } });
  const board = await reserveOn(lab);
  const { closed } = await watched(board);
  const run = await lab.start("echo $$ > ~/pid; exec sleep 600", { reservation: board.id });
  const pid = await lab.pid();
  await lab.agent.stop("SIGKILL");
  lab.launch();
  t.is((await taskOf(lab, board)).cause, "interrupted");
  t.not((await lab.ended(run)).state, "succeeded");
  t.is((await closed).code, "lease_lost");
  t.false(isRunning(pid));
  t.is(lab.read("order"), "after\n");
  await board.release();
});
