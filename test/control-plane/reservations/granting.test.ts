import test from "ava";
import { runMuster, until } from "../../support/process.ts";
import { awaiting, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const reserve = (lab, flags, ...command) =>
  runMuster(["reserve", lab.deviceId, "--profile", server.profilePath, ...flags, "--", ...command]);
const lastTask = (lab) =>
  until(async () => (await server.admin.request("tasks/list", { device_id: lab.deviceId })).items[0]);

for (const hook of ["before", "health"]) {
  test(`a reservation is not granted while ${hook} runs, and its command never runs if that fails`, async (t) => {
    const lab = await newLab(t, server, { config: { hooks: [{ [hook]: sh(`${awaiting("go")}; exit 1`) }] } });
    const command = reserve(lab, [], "echo", "ran");
    const { task_id } = await lastTask(lab);
    t.like(await server.admin.request("reservations/get", { task_id }), { state: "waiting", ends_at: null });
    await t.throwsAsync(lab.submit("exec", { reservation: task_id }), { code: "conflict" });
    await t.throwsAsync(server.admin.request("streams/locate", { task_id }), { code: "conflict" });
    lab.touch("go");
    const { code, stdout, stderr } = await command;
    t.deepEqual([code, stdout], [125, ""]);
    t.regex(stderr, new RegExp(`The ${hook} hook failed`));
  });
}

test("a reservation's time begins when before has passed", async (t) => {
  const lab = await newLab(t, server, { config: { hooks: [{ before: sh(awaiting("go")) }] } });
  const reserving = server.admin.reserve({ device_id: lab.deviceId, for_ms: 60_000 });
  await lastTask(lab);
  const allowedAt = Date.now();
  lab.touch("go");
  const reservation = await reserving;
  t.true(Date.parse(reservation.info.ends_at) >= allowedAt + 60_000);
  await reservation.release();
});

test("a reservation that is given up before it was granted is no success", async (t) => {
  const lab = await newLab(t, server, { config: { hooks: [{ before: sh(awaiting("go")) }] } });
  const { task_id } = await server.admin.request("reservations/create", { device_id: lab.deviceId, for_ms: 60_000 });
  await lastTask(lab);
  await server.admin.request("reservations/release", { task_id });
  t.is((await lab.ended({ task_id })).state, "cancelled");
});

test("a command's exit code and labels are recorded with its reservation, and listed", async (t) => {
  const lab = await newLab(t, server);
  t.is((await reserve(lab, ["--label", "job=nightly-7"], ...sh("exit 7"))).code, 7);
  t.like(await lab.ended(await lastTask(lab)), { state: "failed", cause: "action", exit_code: 7 });
  t.regex((await server.cli("tasks", "list", "--selector", "job=nightly-7")).stdout, /reserve +failed \(action\) +7 /);

  t.is((await reserve(lab, [], "true")).code, 0);
  t.like(await lab.ended(await lastTask(lab)), { state: "succeeded", exit_code: 0 });
});

test("a command that outlasts its reservation is recorded as timed out", async (t) => {
  const lab = await newLab(t, server);
  t.is((await reserve(lab, ["--for", "1s"], "sleep", "600")).code, 125);
  t.like(await lab.ended(await lastTask(lab)), { state: "failed", cause: "timeout" });
});

test("a command that is cut off by a release is not recorded as a success", async (t) => {
  const lab = await newLab(t, server);
  const command = reserve(lab, [], "sleep", "600");
  const { task_id } = await lastTask(lab);
  await until(async () => (await server.admin.request("reservations/get", { task_id })).state === "held");
  await server.admin.request("reservations/release", { task_id });
  t.is((await command).code, 125);
  t.is((await lab.ended({ task_id })).state, "cancelled");
});

test("a reservation whose after hook fails is a lab fault, unless its command had failed", async (t) => {
  const lab = await newLab(t, server, { config: { hooks: [{ after: ["false"] }] } });
  await reserve(lab, [], "true");
  t.like(await lab.ended(await lastTask(lab)), { state: "failed", cause: "lab" });
  await reserve(lab, [], ...sh("exit 7"));
  t.like(await lab.ended(await lastTask(lab)), { state: "failed", cause: "action", exit_code: 7 });
});

test("a healthy board that fails its check meanwhile is not granted, even by name and with recovery", async (t) => {
  const actions = [{ name: "reserve", builtin: "reserve", recovery: true }];
  const lab = await newLab(t, server, { config: { actions, hooks: [{ health: sh(`${awaiting("go")}; exit 1`) }] } });
  const command = reserve(lab, [], "echo", "ran");
  await lastTask(lab);
  lab.touch("go");
  t.like(await command, { code: 125, stdout: "" });
  t.like(await reserve(lab, [], "echo", "ran"), { code: 0, stdout: "ran\n" });
});
