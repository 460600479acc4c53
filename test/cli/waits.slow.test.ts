import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import test from "ava";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import { spawnMuster, tempDir, until } from "../support/process.ts";
import { awaiting, fileWith, newLab, sh } from "../support/real-host.ts";
import { newLink, startShapedLink } from "../support/shaped-link.ts";
import { sharedServer } from "../support/shared-server.ts";

/** So long that nothing here is freed by a lease. */
const LEASE = ["--lease", "10m"];

const server = await sharedServer(test, { args: ["--advertise", "127.0.0.1:1"] });
const hasEnded = async (task_id) => isFinal((await server.admin.request("tasks/get", { task_id })).state);

function start(t, profile, args) {
  const command = spawnMuster(args, { env: { MUSTER_PROFILE: fileWith(JSON.stringify(profile)) } });
  t.teardown(() => command.stop("SIGKILL"));
  return command;
}

/** A port that accepts connections and never answers. */
async function silentPort(t) {
  const listener = createServer((socket) => socket.on("error", () => socket.destroy()).resume());
  await once(listener.listen(0, "127.0.0.1"), "listening");
  t.teardown(() => listener.close());
  return listener.address().port;
}

/** A profile whose first connection works. Later ones, which carry streams and files, get no answer. */
async function withSilentStreams(t) {
  const [link, silent] = [newLink(), await silentPort(t)];
  t.teardown(link.close);
  const port = await link.listen({
    host: "127.0.0.1",
    get port() {
      return link.connections > 1 ? silent : server.port;
    },
  });
  return { ...server.admin.profile, urls: [`mqtts://127.0.0.1:${port}`] };
}

function fallSilent(link) {
  link.forgetFlows();
  link.refuses = () => true;
}

test("a command says that it is connecting, and a signal ends that", async (t) => {
  const profile = { ...server.admin.profile, urls: [`mqtts://127.0.0.1:${await silentPort(t)}`] };
  const cases = [
    [["hosts", "list"], "SIGINT", null],
    [["run", "exec", "--on", "a=b"], "SIGTERM", 130],
    [["watch"], "SIGHUP", 130],
  ];
  for (const [args, signal, code] of cases) {
    const command = start(t, profile, args);
    await command.waitFor(`Waiting for a connection to ${profile.urls[0]}`);
    t.is(await command.stop(signal), code);
  }
});

test("an agent says that it is connecting, and a signal ends that", async (t) => {
  const { join } = await server.admin.request("tokens/create", {});
  const silent = join.replace(/\/\/[^/]+/, `//127.0.0.1:${await silentPort(t)}`);
  const agent = spawnMuster(["agent", "--state-dir", tempDir(), "--join", silent]);
  await agent.waitFor("Waiting for a connection to the server");
  t.is(await agent.stop("SIGHUP"), 0);
});

test("a console, forward or upload that gets no answer says so, and a signal frees the board", async (t) => {
  const lab = await newLab(t, server, {
    link: await startShapedLink(t, server),
    config: {
      actions: [
        { name: "flash", run: ["true"], files: { image: {} } },
        { name: "gdb", run: sh(awaiting("end")), forward: "auto" },
      ],
    },
  });
  const viewer = start(t, await withSilentStreams(t), ["console", lab.deviceId, ...LEASE]);
  await viewer.waitFor("Waiting for the console to open");
  const [{ task_id }] = (await server.admin.request("reservations/list", { device_id: lab.deviceId })).items;
  t.is(await viewer.stop("SIGINT"), 130);
  await until(() => hasEnded(task_id));

  const file = `image=${fileWith(randomBytes(1 << 20))}`;
  const run = start(t, await withSilentStreams(t), ["run", "flash", "--device", lab.deviceId, "--file", file]);
  await run.waitFor("Waiting for the inputs to be uploaded");
  t.is(await run.stop("SIGHUP"), 130);

  const forward = start(t, await withSilentStreams(t), ["forward", (await lab.submit("gdb")).task_id]);
  const [, port] = await forward.waitFor(/^127\.0\.0\.1:(\d+)$/m);
  const dropped = once(connect(Number(port), "127.0.0.1").resume(), "close");
  await forward.waitFor("Waiting for the forwarded port to open");
  t.is(await forward.stop("SIGTERM"), 0);
  await dropped;
});

test("commands say that the server has fallen silent, and a signal ends them", async (t) => {
  const lab = await newLab(t, server, { link: await startShapedLink(t, server) });
  const link = await startShapedLink(t, server);
  const device = ["--device", lab.deviceId];
  const run = start(t, link.profile(), [
    "run",
    "exec",
    ...device,
    ...LEASE,
    "--",
    ...sh(`echo began; ${awaiting("end")}`),
  ]);
  await run.waitFor("began");
  const patient = start(t, link.profile(), ["reserve", lab.deviceId, ...LEASE]);
  await patient.waitFor("Waiting. ");
  fallSilent(link);
  for (const command of [run, patient]) await command.waitFor("Waiting for an answer from the server at");

  run.child.kill("SIGTERM");
  await run.waitFor("Cancelling");
  t.is(await patient.stop("SIGHUP"), 130);
  t.is(await run.exited, 130);
  t.regex(run.stderr(), /Leaving without the server's answer|Not waiting any longer/);
});

test("a signal frees the board even if the command's connection has just been forgotten", async (t) => {
  const lab = await newLab(t, server, { link: await startShapedLink(t, server) });
  const link = await startShapedLink(t, server);
  const reserve = start(t, link.profile(), ["reserve", lab.deviceId, ...LEASE]);
  const [, task_id] = await reserve.waitFor(/MUSTER_RESERVATION=(t_\w+)/);
  link.forgetFlows();
  t.is(await reserve.stop("SIGTERM"), 0);
  t.like(await lab.ended({ task_id }), { state: "succeeded" });
});

test("a cancelled run does not wait out a silent host, and a second signal waits for nothing", async (t) => {
  const link = await startShapedLink(t, server);
  const devices = ["a", "b"].map((name) => ({ name, driver: "simulated" }));
  const lab = await newLab(t, server, { link, config: { devices } });
  const [patient, hasty] = (await lab.devices()).map(({ device_id }) =>
    start(t, server.admin.profile, [
      "run",
      "exec",
      "--device",
      device_id,
      ...LEASE,
      "--",
      ...sh(`echo began; ${awaiting("end")}`),
    ]),
  );
  for (const run of [patient, hasty]) await run.waitFor("began");
  fallSilent(link);
  await until(() => !hasty.child.kill("SIGTERM"));
  t.is(hasty.child.signalCode, "SIGTERM");
  t.is(await patient.stop("SIGTERM"), 130);
  const [, task_id] = await patient.waitFor(/Submitted (t_\w+).*Not waiting any longer/s);
  t.truthy((await lab.get({ task_id })).stopping);
});

test("reserve passes a signal to its command, kills it at the second, and releases the board", async (t) => {
  const lab = await newLab(t, server, { link: await startShapedLink(t, server) });
  const script = `trap 'echo ignored' TERM; echo $MUSTER_RESERVATION began; while :; do sleep 0.1; done`;
  const reserve = start(t, server.admin.profile, ["reserve", lab.deviceId, ...LEASE, "--", ...sh(script)]);
  const [, task_id] = await reserve.waitFor(/(t_\w+) began/);
  reserve.child.kill("SIGTERM");
  await reserve.waitFor(/ignored.*Waiting for sh to end/s);
  t.is(await reserve.stop("SIGTERM"), 137);
  t.like(await lab.ended({ task_id }), { exit_code: 137 });
});
