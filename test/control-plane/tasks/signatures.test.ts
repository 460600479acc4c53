import { statSync } from "node:fs";
import test from "ava";
import { publishedSignatures } from "../../../agent/config/signatures.ts";
import { runMuster, until } from "../../support/process.ts";
import { board, dump, random } from "../../support/raw-client.ts";
import { http, labOn } from "../../support/raw-host.ts";
import { newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "300"] });
const env = { MUSTER_PROFILE: server.profilePath };
const suites = (...choices) => ({ params: { suite: { type: "choice", choices } } });

/** Hosts that publish what the lab's one action takes. */
function publishingLab(t) {
  const lab = labOn(t, server);
  return {
    ...lab,
    taking: (signature, options = {}) => lab.host({ device: { signatures: { [lab.action]: signature } }, ...options }),
    refuses: (params, message) => t.throwsAsync(lab.submit({ params }), { code: "rejected", message }),
  };
}

test("an agent publishes its actions' parameters and files, and none of its config's secrets", async (t) => {
  const secret = `s${random()}`;
  const params = {
    password: { type: "text", default: `${secret} !` },
    pin: { type: "integer", default: 918273645 },
    speed: { type: "choice", choices: ["slow", "fast"], default: "slow" },
    unlock: { type: "flag", arg: `--key=${secret}` },
  };
  const run = ["echo", "{params.password}", "{params.pin}", "{params.unlock}"];
  const login = { name: "login", run, params, files: { map: { optional: true } }, env: { TOKEN: secret } };
  const lab = await newLab(t, server, { config: { actions: [login] } });
  const stored = await dump(server);
  t.false(stored.includes(secret) || stored.includes("918273645"));
  const { stdout } = await runMuster(["devices", "show", lab.deviceId], { env });
  t.regex(stdout, /login +password=TEXT \(optional\), pin=INTEGER \(optional\), speed=slow\|fast \(default slow\)/);
  t.regex(stdout, /flash-and-test +suite=smoke\|full\|failing \(default smoke\), file firmware/);
  t.is((await lab.run("login")).stdout, `${secret} ! 918273645\n`);
  // Only the host knows that this is its default, which need not be one word.
  t.is((await lab.run("login", { params: { password: `${secret} !` } })).state, "succeeded");
  t.is((await lab.run("login", { params: { password: "two words" } })).cause, "rejected");

  const body = JSON.stringify({ action: "login", device_id: lab.deviceId, params: { sped: "fast" } });
  const response = await http(server, "POST", "/v1/tasks/submit", { body });
  t.is(response.status, 422);
  t.regex((await response.json()).error.message, /^login has no parameter "sped". It takes: password, pin/);
  await t.throwsAsync(lab.submit("flash"), { code: "rejected", message: "flash needs the file firmware." });
  const words = ["run", "login", "--device", lab.deviceId, "--param", "speed=fsat"];
  const { code, stderr } = await runMuster(words, { env });
  t.deepEqual([code, /must be one of slow, fast/.test(stderr), /Submitted/.test(stderr)], [126, true, false]);
});

test("a run that would be refused uploads nothing", async (t) => {
  const lab = publishingLab(t);
  const [device] = (await lab.taking({ ...suites("smoke"), files: { image: {} } })).ids;
  const stored = () => server.db.collection("files").countDocuments({ size: statSync(import.meta.filename).size });
  const run = (name, ...words) =>
    runMuster(["run", lab.action, "--file", `${name}=${import.meta.filename}`, ...words], { env });
  const one = await run("imgae", "--device", device);
  t.regex(one.stderr, /has no file "imgae"/);
  const all = await run("image", "--on", "pool=default", "--all", "--param", "suite=smok");
  t.regex(all.stdout, /failed.*one of smoke/);
  t.deepEqual([one.code, all.code, await stored()], [126, 1, 0]);
  await run("image", "--device", device, "--param", "suite=smoke", "--detach");
  t.is(await stored(), 1);
});

test("where devices differ, a task goes to one that accepts it, and is refused only if none would", async (t) => {
  const lab = publishingLab(t);
  const [older, newer] = [await lab.taking(suites("smoke")), await lab.taking(suites("smoke", "full"))];
  await lab.refuses({ suite: "smok" }, /must be one of smoke/);
  const full = await lab.submit({ params: { suite: "full" } });
  const smoke = await lab.submit({ params: { suite: "smoke" } });
  t.is(await older.work(), smoke.task_id);
  t.is(await older.claim(), null);
  await newer.link.end();
  await until(async () => (await lab.get(full)).waiting.reason === "offline");
  await newer.connect();
  t.is(await newer.work(), full.task_id);
  const { items } = await server.admin.request("tasks/actions", { selector: "" });
  t.is(items.filter(({ action }) => action === lab.action).length, 2);
});

test("a changed config counts at once", async (t) => {
  const lab = publishingLab(t);
  const host = await lab.taking(suites("smoke"));
  await lab.refuses({ suite: "full" }, /one of smoke\./);
  const signatures = { [lab.action]: suites("full") };
  await host.link.call("devices/enroll", board("usb-0", { actions: [lab.action], signatures }));
  const { task_id } = await lab.submit({ params: { suite: "full" } });
  t.is(await host.work(), task_id);
});

test("a host that publishes nothing checks tasks itself, and counts only while it is there", async (t) => {
  const lab = publishingLab(t);
  await lab.taking(suites("smoke"));
  await lab.taking(suites("any"), { pending: true });
  await lab.refuses({ suite: "any" }, /one of smoke\./);
  const silent = await lab.host();
  const { task_id } = await lab.submit({ params: { suite: "any" } });
  t.is(await silent.work(), task_id);

  const other = publishingLab(t);
  await other.taking(suites("smoke"));
  const gone = await other.host();
  await gone.link.end();
  await until(async () => !(await server.admin.request("devices/get", { device_id: gone.ids[0] })).online);
  await other.refuses({ suite: "any" }, /one of smoke\./);
  t.is((await other.submit({ device_id: gone.ids[0], params: { suite: "any" } })).state, "queued");
});

test("a pattern that backtracks without end is left to its host", async (t) => {
  const lab = publishingLab(t);
  await lab.taking({ params: { name: { type: "text", pattern: "(a+)+" } } });
  // On a busy machine even a quick check can run out of time, and let its task through.
  await until(() =>
    lab.submit({ params: { name: "b" } }).then(
      () => false,
      ({ code }) => code === "rejected",
    ),
  );
  t.is((await lab.submit({ params: { name: `${"a".repeat(100)}!` } })).state, "queued");
});

test("signatures that do not fit are left out, the largest first", (t) => {
  const choices = Array.from({ length: 4000 }, (_, index) => `choice-${index}`);
  const large = { name: "large", params: { p: { type: "choice", choices } } };
  t.deepEqual(Object.keys(publishedSignatures([large, { name: "small" }])), ["small"]);
});
