import { writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { parseJoinString } from "../../schemas/protocol/join-string.ts";
import { shellWord } from "../../schemas/text.ts";
import { finished, MAIN, runMuster, spawnProgram, tempDir } from "../support/process.ts";
import {
  board,
  enrollHost,
  hostOf,
  hostWithDevice,
  random,
  registerHost,
  times,
  tokenOf,
} from "../support/raw-client.ts";
import { ownServer, sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "600"] });
const { cli } = server;
const statesOf = (hosts) => Promise.all(hosts.map(async (host) => (await hostOf(server, host)).state));

async function json(...words) {
  const { code, stdout, stderr } = await cli(...words, "--json");
  if (code !== 0) throw new Error(stderr);
  return JSON.parse(stdout);
}

function fileWith(content) {
  const path = join(tempDir(), "file.txt");
  writeFileSync(path, content);
  return path;
}

test("token create prints one command, whose token has the terms asked for", async (t) => {
  const { stdout, stderr } = await cli("token", "create", "--ttl", "90m", "--label", "site=a=b");
  const { token } = parseJoinString(/^muster agent --join (\S+)\n$/.exec(stdout)[1]);
  const host = await enrollHost(server, { token });
  const made = await tokenOf(server, { token_id: /tk_\w+/.exec(stderr)[0] });
  t.is(Date.parse(made.expires_at) - Date.parse(made.created_at), 90 * 60_000);
  const listed = await cli("token", "list", "--state", "used");
  t.regex(listed.stdout, new RegExp(`${made.token_id} +used .* ${host.host_id} +site="a=b"`));
  t.false(listed.stdout.includes(token));
});

test("tokens are made in bulk, and cancelled by the start of their ids", async (t) => {
  const made = await json("token", "create", "--count", "1001");
  t.is(new Set(made.map(({ token }) => token)).size, 1001);
  const cancelled = await json("token", "cancel", made[0].token_id.slice(0, 12), made[1].token_id);
  t.like(
    cancelled,
    [0, 1].map((n) => ({ token_id: made[n].token_id, state: "cancelled" })),
  );
});

test("token import takes a whole file or none of it", async (t) => {
  const token = random();
  t.regex((await cli("token", "import", fileWith(""))).stderr, /holds no token/);
  t.is((await cli("token", "import", fileWith(`${token}\nshort\n`))).code, 1);
  t.deepEqual(await json("token", "import", fileWith(`${token} a=file\n`), "--label", "a=flag", "--label", "b=flag"), {
    added: 1,
    known: 0,
  });
  t.deepEqual((await hostOf(server, await enrollHost(server, { token }))).labels, { a: "file", b: "flag" });
});

test("token join-string prints a join string with no token, to which one can be added", async (t) => {
  const { stdout } = await cli("token", "join-string");
  const made = await server.admin.request("tokens/create", {});
  t.is(`${stdout.trim()}/${made.token}`, made.join);
});

test("hosts list is a table for people and JSON for scripts, and shows what a pending host is", async (t) => {
  const labels = { batch: random(4) };
  const pending = await registerHost(server, { name: "rack-10", hostname: "pi", hardware_serial: "SN7", labels });
  const active = await hostWithDevice(server, { name: "rack-2", labels });
  const lines = (await cli("hosts", "list", "-l", `batch=${labels.batch}`)).stdout.trim().split("\n");
  t.deepEqual(
    lines.map((line) => line.split(/ {2,}/).slice(0, 7)),
    [
      ["HOST", "NAME", "STATE", "PRESENCE", "ADDRESS", "HOSTNAME", "SERIAL"],
      [active.host_id, "rack-2", "active", "online", "127.0.0.1", "-", "-"],
      [pending.host_id, "rack-10", "pending", "offline", "127.0.0.1", "pi", "SN7"],
    ],
  );
  t.deepEqual(await json("hosts", "list", "-l", `batch=${labels.batch}`, "--state", "pending"), [
    await hostOf(server, pending),
  ]);
});

test("a name or a unique prefix stands for an id, and an ambiguous one changes nothing", async (t) => {
  const host = await hostWithDevice(server, { name: "named" });
  const sameName = await times(2, () => enrollHost(server, { name: "same" }));
  t.regex((await cli("hosts", "show", "named")).stdout, /Devices +1, of which 1 online/);
  t.deepEqual((await json("hosts", "label", host.host_id.slice(0, 10), "site=oslo")).labels, { site: "oslo" });
  t.is((await json("devices", "show", "named/usb-1")).device_id, host.device_id);
  t.regex(
    (await cli("devices", "list", "--host", "named")).stdout,
    /usb-1 +named +serial +enrolled +online +- +site=oslo/,
  );
  const { code, stderr } = await cli("hosts", "revoke", "same");
  t.is(code, 1);
  t.true(sameName.every(({ host_id }) => stderr.includes(host_id)));
  t.deepEqual(await statesOf(sameName), ["active", "active"]);
});

test("a selector acts on its matches only with --yes, and an empty one never does", async (t) => {
  const labels = { batch: random(4) };
  const hosts = [...(await times(2, () => registerHost(server, { labels }))), await registerHost(server)];
  const asked = await cli("hosts", "approve", "-l", `batch=${labels.batch}`);
  t.deepEqual([asked.code, /approve 2 hosts/.test(asked.stderr)], [2, true]);
  t.is((await cli("hosts", "approve", "-l", " ", "--yes")).code, 2);
  t.deepEqual(await statesOf(hosts), ["pending", "pending", "pending"]);
  t.is((await json("hosts", "approve", "-l", `batch=${labels.batch}`, "--yes")).length, 2);
  t.deepEqual(await statesOf(hosts), ["active", "active", "pending"]);
});

test("a file's hosts are all found before any is changed", async (t) => {
  const hosts = await Promise.all(["shelf #3", "shelf-4", "shelf"].map((name) => enrollHost(server, { name })));
  const refused = await cli("hosts", "revoke", "--file", fileWith("name\nshelf #3\nshelf-4\n"));
  t.deepEqual([refused.code, /"name"[\s\S]*nothing was changed/.test(refused.stderr)], [1, true]);
  t.deepEqual(await statesOf(hosts), ["active", "active", "active"]);
  await json("hosts", "revoke", "--file", fileWith('\ufeff# old\r\n"shelf #3",\r\n,\r\n shelf-4 # broken\r\n'));
  t.deepEqual(await statesOf(hosts), ["revoked", "revoked", "active"]);
});

test("a change that fails for one of several hosts is made to the rest, and exits with 1", async (t) => {
  const hosts = await times(2, () => registerHost(server));
  await server.admin.request("hosts/revoke", hosts[0]);
  const { code, stderr } = await cli("hosts", "approve", ...hosts.map(({ host_id }) => host_id));
  t.deepEqual([code, stderr.includes(hosts[0].host_id)], [1, true]);
  t.deepEqual(await statesOf(hosts), ["revoked", "active"]);
});

test("exit codes tell a refusal from a usage error from an outage", async (t) => {
  const own = await ownServer(t, server);
  const empty = await own.cli("hosts", "list");
  t.deepEqual([empty.code, empty.stdout], [0, ""]);
  t.is((await own.cli("hosts", "show", "nobody")).code, 1);
  t.is((await own.cli("token", "create", "--ttl", "5")).code, 2);
  await own.stop();
  t.like(await own.cli("hosts", "list", "--json"), { code: 3, stdout: "" });
});

test("the profile comes from a variable or the data folder, and a bad one is named but not quoted", async (t) => {
  t.is((await runMuster(["token", "create"], { env: { MUSTER_PROFILE: server.profilePath } })).code, 0);
  t.is((await runMuster(["token", "create", "--data-dir", server.dataDir])).code, 0);
  t.regex((await runMuster(["hosts", "list"])).stderr, /no server's profile.*--profile/);
  const { stderr } = await runMuster(["hosts", "list", "--profile", fileWith('{"secret": hush')]);
  t.regex(stderr, /^muster: The profile \S+ is not JSON/);
  t.notRegex(stderr, /hush/);
});

test("text from a host stays text in a terminal, and arrives whole in JSON", async (t) => {
  const local_ref = "\u001b]0;title\u0007\u009b2J\nh_forged\u202e";
  const host = await hostWithDevice(server, { name: "evil\u202e\u2028", labels: { note: "\u2066x" } });
  const { device_id } = await host.link.call("devices/enroll", board(local_ref));
  for (const words of [
    ["hosts", "show", host.host_id],
    ["devices", "list", "--host", host.host_id],
    ["devices", "show", device_id],
  ]) {
    const { stdout } = await cli(...words);
    t.true(stdout.includes("evil\\u202e"));
    t.notRegex(stdout, /(?!\n)[\p{Cc}\p{Bidi_Control}\u2028]|^h_forged/mu);
  }
  const { stdout } = await cli("devices", "show", device_id, "--json");
  t.notRegex(stdout, /(?!\n)[\p{Cc}\p{Bidi_Control}]/u);
  t.is(JSON.parse(stdout).local_ref, local_ref);
});

test("a reader that leaves early is no error", async (t) => {
  const command = [process.execPath, MAIN, "token", "create", "--count", "2000", "--profile", server.profilePath];
  const shell = spawnProgram("bash", ["-o", "pipefail", "-c", `${command.map(shellWord).join(" ")} | head -n 1`]);
  t.like(await finished(shell), { code: 0, stderr: "" });
});
