import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { buffer } from "node:stream/consumers";
import test from "ava";
import { describeFailure } from "../../../cli/run/outcome.ts";
import { newKey, rawStream } from "../../support/consoles.ts";
import { freePort, runMuster, spawnMuster, until } from "../../support/process.ts";
import { awaiting, BOARD, EXEC, isRunning, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);

/** A service that sends its name, and then echoes. */
async function newService(t, name) {
  const open = new Set();
  const listener = createServer({ allowHalfOpen: true }, (socket) => {
    open.add(socket);
    socket.on("error", () => socket.destroy()).on("close", () => open.delete(socket));
    socket.write(name);
    socket.pipe(socket);
  }).listen(0, "127.0.0.1");
  t.teardown(() => listener.close());
  await once(listener, "listening");
  return { address: `127.0.0.1:${listener.address().port}`, open };
}

const exchange = (port, data) => buffer(connect(port, "127.0.0.1").end(data));

test.serial("many connections to several services go on beside a run, and close with the reservation", async (t) => {
  const [web, rpc] = [await newService(t, "web"), await newService(t, "rpc")];
  const devices = [{ ...BOARD, services: { web: web.address, rpc: rpc.address } }];
  const lab = await newLab(t, server, { config: { devices } });
  t.regex((await server.cli("devices", "show", lab.deviceId)).stdout, /^Services +web, rpc$/m);
  const board = await server.admin.reserve({ device_id: lab.deviceId });
  await lab.start(`echo $$ > ~/pid; ${awaiting("never")}`, { reservation: board.id });
  await lab.pid();

  const env = { MUSTER_PROFILE: server.profilePath, MUSTER_RESERVATION: board.id };
  const command = spawnMuster(["forward", "web"], { env });
  const [, port] = await command.waitFor(/127\.0\.0\.1:(\d+)\n/);
  const data = randomBytes(2 ** 20);
  t.true((await exchange(Number(port), data)).equals(Buffer.concat([Buffer.from("web"), data])));

  const local = await board.forward("rpc");
  const clients = [];
  while (clients.length < 70) {
    clients.push(connect(local.port, "127.0.0.1"));
    await once(clients.at(-1), "data");
  }
  // They leave room for a console.
  (await board.console()).destroy();
  const closed = Promise.all(clients.map((client) => once(client, "close")));
  // Not by `board`, which would close its own local port.
  await server.admin.request("reservations/release", { task_id: board.id });
  await closed;
  await board.detach();
  await until(() => rpc.open.size === 0);
  t.is(await command.exited, 125);
});

test.serial("only the holder reaches a service, only by its name, and its address stays on the host", async (t) => {
  const [web, port] = [await newService(t, "web"), await freePort()];
  const devices = [{ ...BOARD, vars: { port }, services: { down: "127.0.0.1:{vars.port}" } }];
  const lab = await newLab(t, server, { config: { devices } });
  const board = await server.admin.reserve({ device_id: lab.deviceId });
  const open = async (name, { key_id, secret } = server.admin.profile, task_id = board.id) =>
    (await rawStream(server, { key_id, secret, task_id, open: { type: "service", name } })).closed;

  const refused = await open("down");
  t.regex(refused.message, /cannot reach the service down of board \(ECONNREFUSED\)/);
  t.notRegex(JSON.stringify([refused, await lab.device()]), new RegExp(`:${port}|127\\.0\\.0\\.1`));
  for (const name of [web.address, "constructor"]) t.like(await open(name), { code: "not_found" });
  t.like(await open("down", (await newKey(t, server, "bob")).profile), { code: "forbidden" });
  const run = await lab.start(awaiting("never"), { reservation: board.id });
  t.like(await open("down", undefined, run.task_id), { code: "not_found" });

  const env = { MUSTER_PROFILE: server.profilePath, MUSTER_RESERVATION: board.id };
  t.regex((await runMuster(["forward", "ssh"], { env })).stderr, /board has no service ssh\. It has: down\./);
  await board.release();
});

const LISTEN = `require("fs").writeFileSync(process.env.HOME + "/" + process.env.MUSTER_TASK_ID, process.pid + "\\n");
  require("net").createServer((client) => client.end(process.env.MUSTER_TASK_ID)).listen(process.env.MUSTER_FORWARD, "127.0.0.1")`;

test.serial("a debug server runs beside actions that need no probe, and is stopped for those that may", async (t) => {
  const gdb = { name: "gdb", forward: "auto", run: [process.execPath, "-e", LISTEN] };
  const actions = [
    EXEC,
    gdb,
    { ...gdb, name: "web", uses_probe: false },
    { name: "relay", uses_probe: false, run: sh(":") },
  ];
  const lab = await newLab(t, server, { config: { actions } });
  const board = await server.admin.reserve({ device_id: lab.deviceId });
  const inside = { reservation: board.id };
  const local = await server.admin.forward(board.id);
  t.teardown(local.close);
  async function serve(action) {
    const task = await lab.submit(action, inside);
    return { ...task, pid: await lab.pid(task.task_id) };
  }
  const answers = async ({ task_id }) => t.is(String(await buffer(connect(local.port, "127.0.0.1"))), task_id);

  const first = await serve("gdb");
  for (const action of ["power-cycle", "relay"]) t.like(await lab.run(action, inside), { state: "succeeded" });
  await t.throwsAsync(lab.run("exec", inside), { code: "rejected" }, "a run with bad inputs");
  await answers(first);

  const flash = await lab.sh(`[ ! -e /proc/${first.pid}/fd/0 ]`, inside);
  t.like(flash, { state: "succeeded" });
  const stopped = await lab.ended(first);
  t.is(stopped.state, "cancelled");
  t.regex(describeFailure(stopped.task), /^It was stopped for exec, which may need the same probe/);

  const second = await serve("gdb");
  const web = await serve("web");
  t.is((await lab.ended(second)).state, "cancelled");
  await lab.start(`echo $$ > ~/pid; ${awaiting("never")}`, inside);
  const beside = await lab.pid();
  const queued = await lab.submit("relay", inside);
  await answers(web);
  t.is((await lab.get(queued)).state, "queued", "other runs still go one at a time");

  await board.release();
  await lab.ended({ task_id: board.id });
  t.false([web.pid, beside].some(isRunning));
  const locks = () => server.db.collection("tasks").distinct("held_devices", { device_id: lab.deviceId });
  await until(async () => (await locks()).length === 0);
});
