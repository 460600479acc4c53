import { chmodSync, copyFileSync, mkdirSync, readFileSync, renameSync, rmSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { startBroker } from "../../../broker/index.ts";
import { connect, WrongServer } from "../../../client/index.ts";
import { formatProfile, loadProfile } from "../../../client/profile.ts";
import { fingerprintOf } from "../../../client/transport/pinning.ts";
import { followSuccessions } from "../../../client/transport/succession.ts";
import { Authority, newAuthorityPem } from "../../../control-plane/access/certificate-authority.ts";
import { parseJoinString } from "../../../schemas/protocol/join-string.ts";
import { newMachine } from "../../support/agent.ts";
import { runMuster, tempDir, until } from "../../support/process.ts";
import { asHost, dump, enrollHost, hostOf, newToken, ready } from "../../support/raw-client.ts";
import { awaiting, fileWith, newLab } from "../../support/real-host.ts";
import { anotherDatabase } from "../../support/server.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";
import { muster, newFile, newFolder, serve, succeeds } from "../../support/stored.ts";
import {
  authoritiesIn,
  dependents,
  fingerprintInProfile,
  fingerprintsIn,
  hasNewCa,
  QUICK_HEARTBEATS,
  verifyAt,
} from "./support.ts";

const shared = await sharedServer(test);
const rotate = (server) => server.admin.request("ca/rotate", {});
const retire = (server, force = false) => server.admin.request("ca/retire", { force });

test("a fleet changes its CA while it works, and the old key is then worth nothing", async (t) => {
  const server = await ownServer(t, shared, ...QUICK_HEARTBEATS);
  const [old] = authoritiesIn(server.dataDir);
  const [absent, late] = [newMachine(t), newMachine(t)];
  const [firstJoin, unspent] = [(await newToken(server)).join, await newToken(server)];
  const [lab, absentId] = await Promise.all([newLab(t, server), absent.visit("--join", firstJoin)]);
  const task = await lab.start(`${awaiting("go")}; echo done > "$MUSTER_OUT_DIR/result"`);

  const { fingerprint } = JSON.parse((await server.cli("ca", "rotate", "--json")).stdout);
  t.like(await rotate(server), { started: false, fingerprint });
  await hasNewCa(server, lab.hostId);
  const { stdout } = await server.cli("ca", "status");
  t.regex(stdout, new RegExp(`host +${absentId} .*Offline`));
  t.regex(stdout, new RegExp(`token +${unspent.token_id} `));
  await t.throwsAsync(retire(server), { code: "conflict", message: new RegExp(absentId) });
  t.true((await server.admin.request("fleet/status", {})).attention.some(({ concern }) => concern === "ca_rotation"));

  // An old token still works, and a host with the old CA accepts a join string with the new.
  const newJoin = (await server.admin.request("server/info", {})).join;
  t.is(parseJoinString(newJoin).fingerprint, fingerprint);
  const [returned, lateAgent] = [absent.start("--join", newJoin), late.start("--join", unspent.join)];
  await Promise.all([hasNewCa(server, absentId), lateAgent.online().then((id) => hasNewCa(server, id))]);
  await returned.stop();
  t.regex((await server.cli("ca", "retire")).stdout, /Nothing depends on the old CA/);

  lab.touch("go");
  const done = await lab.ended(task);
  t.like(done, { state: "succeeded", task: { attempts: { length: 1 } } });
  await server.admin.updateCa();
  t.is(readFileSync((await server.admin.download(done.task, tempDir()))[0], "utf8"), "done\n");
  t.false((await hostOf(server, { host_id: lab.hostId })).history.some(({ to }) => to === "offline"));
  // A service's settings may keep the first join string for ever.
  t.is(await absent.visit("--join", firstJoin), absentId);
  t.is(absent.identity().server.fingerprint, fingerprint);

  await t.throwsAsync(verifyAt(server.url, old.certificate), { instanceOf: WrongServer });
  const { tls } = await old.issue([]);
  const underOldKey = await startBroker({ host: "127.0.0.1", port: 0, tls, gateway: undefined, onError: t.fail });
  t.teardown(underOldKey.close);
  const impostor = firstJoin.replace(/\/\/[^/]+/, `//127.0.0.1:${underOldKey.port}`);
  const { stdout: findings } = await absent.run("doctor", "--join", impostor);
  t.regex(findings, /FAIL +server.*no valid certificate from the trusted CA/);

  t.deepEqual(fingerprintsIn(server.dataDir), [fingerprint]);
  t.notRegex(await dump(server), /PRIVATE KEY|sealed/);
  const { items } = await server.admin.request("audit/list", {});
  t.deepEqual(
    items.filter(({ operation }) => operation.startsWith("ca/")).map((entry) => `${entry.operation} ${entry.outcome}`),
    ["ca/retire ok", "ca/retire conflict", "ca/rotate ok", "ca/rotate ok"],
  );
});

test("an agent that cannot learn a CA is listed, works until a forced retirement, and is then cut off", async (t) => {
  const server = await ownServer(t, shared);
  await t.throwsAsync(retire(server), { message: /ca rotate/ });
  const [host, revoked] = [await enrollHost(server), await enrollHost(server)];
  await server.admin.request("hosts/revoke", { host_id: revoked.host_id });
  await server.admin.request("tokens/cancel", { token_id: (await newToken(server)).token_id });
  await rotate(server);
  await newToken(server);
  const link = await asHost(server, host);
  t.teardown(link.end);
  t.is((await link.call("heartbeat", ready())).ca, undefined);
  await until(async () => (await dependents(server, "hosts"))[host.host_id] === "agent_too_old");
  await link.call("describe", { agent_version: "0.1.0" });
  t.regex((await server.cli("hosts", "upgrade", host.host_id)).stdout, /skipped .*`muster installer --agent`/);
  t.deepEqual(await dependents(server, "tokens"), {});
  await t.throwsAsync(retire(server), { code: "conflict" });

  await retire(server, true);
  await link.ask("heartbeat", ready());
  await until(async () => !(await hostOf(server, host)).online);
  await t.throwsAsync(verifyAt(server.url, server.ca), { instanceOf: WrongServer });
  t.deepEqual(await dependents(server, "hosts"), { [host.host_id]: "agent_too_old" });
});

test("a profile in a file updates itself, and one that cannot is listed until it is replaced", async (t) => {
  const server = await ownServer(t, shared);
  const make = async (name, role = "viewer") => ({
    ...(await server.admin.request("keys/create", { name, role })).profile,
    urls: [server.controllerUrl],
  });
  const [json, line, variable] = [await make("json"), await make("line"), await make("variable", "admin")];
  const paths = [fileWith(JSON.stringify(json)), fileWith(formatProfile(line))];
  for (const path of paths) chmodSync(path, 0o640);
  const { fingerprint } = await rotate(server);
  await make("later");
  const listed = async () => Object.keys(await dependents(server, "keys")).sort();
  t.deepEqual(await listed(), [json, line, variable].map(({ key_id }) => key_id).sort());

  for (const path of paths) {
    const client = await connect(path);
    await client.request("keys/self", {});
    await client.close();
    t.is(fingerprintOf((await loadProfile(path)).ca), fingerprint);
    t.is(statSync(path).mode & 0o777, 0o640);
  }
  t.regex(readFileSync(paths[1], "utf8"), /^musterprofile_/);
  const withVariable = (...words) => runMuster(words, { env: { MUSTER_PROFILE: formatProfile(variable) } });
  const refused = await withVariable("ca", "retire");
  t.is(refused.code, 1);
  t.regex(refused.stderr, /muster ca profile[\s\S]*lock it out/);
  t.deepEqual(await listed(), [variable.key_id]);

  const replaced = await connect((await withVariable("ca", "profile")).stdout.trim());
  t.teardown(() => replaced.close());
  await replaced.updateCa();
  t.deepEqual(await listed(), []);
  await retire(server);
  await t.throwsAsync(connect(variable), { instanceOf: WrongServer });
  await t.notThrowsAsync(verifyAt(`wss://127.0.0.1:${server.httpPort}/mqtt`, replaced.profile.ca, "http"));
});

test("a server that was killed between the database and its folder finishes each step", async (t) => {
  const server = await ownServer(t, shared);
  const files = ["ca-key.pem", "ca.pem", "admin.json"].map((name) => join(server.dataDir, name));
  async function killedDuring(step) {
    const before = files.map((path) => readFileSync(path));
    const result = await step(server);
    await server.admin.close();
    await server.stop("SIGKILL");
    for (const [index, path] of files.entries()) writeFileSync(path, before[index]);
    await server.start();
    return result;
  }
  const [old] = fingerprintsIn(server.dataDir);
  const { fingerprint } = await killedDuring(rotate);
  t.deepEqual(fingerprintsIn(server.dataDir), [old, fingerprint]);
  t.is(fingerprintInProfile(server.profilePath), fingerprint);
  t.is(readFileSync(files[1], "utf8").match(/BEGIN/g).length, 2);
  await killedDuring(retire);
  t.deepEqual(fingerprintsIn(server.dataDir), [fingerprint]);
  t.is(readFileSync(files[1], "utf8"), authoritiesIn(server.dataDir)[0].certificate);

  const second = await rotate(server);
  const successions = await until(async () => {
    const list = await (await fetch(`http://127.0.0.1:${server.httpPort}/successions`)).json();
    return list.length === 2 && list;
  });
  t.is(fingerprintOf(followSuccessions(old, successions)), second.fingerprint);
  const to = new Authority(await newAuthorityPem()).certificate;
  t.is(
    followSuccessions(
      old,
      successions.map((each) => ({ ...each, to })),
    ),
    undefined,
  );
});

test("the old CA is not retired, even by force, while the new one cannot be saved", async (t) => {
  const server = await ownServer(t, shared);
  const path = join(server.dataDir, "ca-key.pem");
  renameSync(path, `${path}.aside`);
  mkdirSync(path);
  const { fingerprint, servers_behind } = await rotate(server);
  t.is(servers_behind.length, 1);
  await t.throwsAsync(retire(server, true), { message: /not been able to save/ });
  rmSync(path, { recursive: true });
  await retire(server);
  t.deepEqual(fingerprintsIn(server.dataDir), [fingerprint]);
});

test("a backup from during a rotation has both CAs, and an earlier one works with today's key", async (t) => {
  const server = await ownServer(t, shared);
  const [before, during, stale] = [newFile(), newFile(), tempDir()];
  const place = { dataDir: server.dataDir, uri: server.mongoUri };
  const keyIn = (dataDir) => join(dataDir, "ca-key.pem");
  copyFileSync(keyIn(server.dataDir), keyIn(stale));
  await succeeds(muster("backup", before, place));
  const { fingerprint } = await rotate(server);
  await succeeds(muster("backup", during, place));
  await retire(server);
  t.regex((await muster("backup", newFile(), { ...place, dataDir: stale })).stderr, /has been retired/);

  const [{ certificate }] = authoritiesIn(server.dataDir);
  for (const file of [during, before]) {
    const restored = { dataDir: newFolder(), uri: anotherDatabase(shared) };
    await succeeds(muster("restore", file, restored));
    if (file === before) copyFileSync(keyIn(server.dataDir), keyIn(restored.dataDir));
    const { admin, port } = await serve(t, restored);
    t.deepEqual((await admin.request("server/info", {})).ca, { fingerprint, rotating: file === during });
    await verifyAt(`mqtts://127.0.0.1:${port}`, certificate);
  }
});
