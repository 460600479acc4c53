import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect as connectTcp } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import test, { type ExecutionContext } from "ava";
import { connect } from "../../../client/index.ts";
import { formatProfile } from "../../../client/profile.ts";
import { RESERVE, watched } from "../../support/consoles.ts";
import { spawnMuster, until } from "../../support/process.ts";
import { awaiting, BOARD, EXEC, fileWith, newLab, sh } from "../../support/real-host.ts";
import { SLOW, startShapedLink } from "../../support/shaped-link.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--advertise", "127.0.0.1:1"] });
const LEASE_MS = 20_000;
const config = { devices: [BOARD, { ...BOARD, name: "second" }], actions: [EXEC, RESERVE] };

const connectionsOf = async (hostId: string): Promise<number> =>
  (await server.db.collection("hosts").findOne({ _id: hostId })).connection;

async function labBehind(t: ExecutionContext, shape = {}) {
  const link = await startShapedLink(t, server, shape);
  const lab = await newLab(t, server, { link, config });
  const client = await connect(link.profile());
  t.teardown(() => client.close());
  return { link, lab, client };
}

test("`run` and `reserve` keep their short leases when a NAT forgets both their flows and the host's", async (t) => {
  const { link, lab } = await labBehind(t, SLOW);
  const env = { MUSTER_PROFILE: formatProfile(link.profile()) };
  const [one, other] = await lab.devices();
  const terms = (device: { device_id: string }) => [device.device_id, "--lease", `${LEASE_MS}ms`, "--"];
  const script = sh(`echo started; ${awaiting("end")}`);
  const commands = [
    spawnMuster(["run", "exec", "--device", ...terms(one), ...script], { env }),
    spawnMuster(["reserve", ...terms(other), ...script], { env: { ...env, HOME: lab.home } }),
  ];
  t.teardown(() => Promise.all(commands.map((command) => command.stop("SIGKILL"))));
  await Promise.all(commands.map((command) => command.waitFor(/^started/m)));
  link.forgetFlows();
  await sleep(LEASE_MS + 2000);
  lab.touch("end");
  for (const command of commands) t.is(await command.exited, 0, command.output());
});

test("a watch, a long poll and a console each carry on after their flows are forgotten", async (t) => {
  const { link, lab, client } = await labBehind(t);
  const reservation = await client.reserve({ device_id: lab.deviceId, for_ms: 300_000 });
  const { serial, text } = await watched(reservation);
  const events = client.watch(["hosts"], { id: lab.hostId });
  while ((await events.next()).value.kind !== "synced");
  const ended = reservation.ended();
  link.forgetFlows();
  await server.admin.request("hosts/label", { host_id: lab.hostId, set: { seen: "yes" } });
  serial.write("typed into silence\n");
  for await (const event of events) if (event.kind === "hosts" && event.entity.labels.seen) break;
  await until(() => text().includes("typed into silence"));
  await server.admin.request("reservations/release", { task_id: reservation.id });
  t.not((await ended).state, "held");
});

test("a link of 64 kbit/s that logs and files fill costs neither end its connection", async (t) => {
  const { link, lab, client } = await labBehind(t, { roundTripMs: 300 });
  const { abandoned } = await client.httpEndpoint();
  const before = await connectionsOf(lab.hostId);
  link.bitsPerSecond = 64_000;
  const task = await lab.start("head -c 30000 /dev/urandom");
  // Pings wait behind this request for many seconds. The server ignores the field.
  const longRequest = client.request("hosts/list", { padding: "x".repeat(50_000) });
  await Promise.all([longRequest, client.upload(fileWith(randomBytes(40_000)))]);
  t.is((await lab.ended(task)).task.state, "succeeded");
  t.is(await connectionsOf(lab.hostId), before);
  t.false(abandoned?.aborted);
});

test("a connection is kept through an outage in which no new one would work", async (t) => {
  const { link, client } = await labBehind(t);
  const { abandoned } = await client.httpEndpoint();
  link.refuses = () => true;
  link.roundTripMs = 12_000;
  await client.request("server/info", {});
  t.true(link.refused > 0);
  t.false(abandoned?.aborted);
});

test("a forwarded connection ends at both ends when its holder's flow is forgotten", async (t) => {
  const program = `require("net").createServer((tcp) => tcp.resume().on("close", () => process.exit()).write("hello"))
    .listen(process.argv[1], "127.0.0.1")`;
  const serve = { name: "serve", forward: "auto", run: [process.execPath, "-e", program, "{forward}"] };
  const lab = await newLab(t, server, { link: await startShapedLink(t, server), config: { actions: [serve] } });
  const link = await startShapedLink(t, server);
  const client = await connect(link.profile());
  t.teardown(() => client.close());
  const task = await lab.submit("serve");
  await until(async () => (await lab.get(task)).state === "running");
  const local = await client.forward(task.task_id);
  t.teardown(local.close);
  const tcp = connectTcp(local.port, "127.0.0.1");
  await once(tcp, "data");
  // The holder's first ping tells the server that it would not stay silent for long.
  await sleep(8000);
  link.forgetFlows();
  await once(tcp, "close");
  await until(async () => (await lab.get(task)).state !== "running", "the program's end", 180_000);
  t.is((await lab.get(task)).state, "succeeded");
});
