import { once } from "node:events";
import { readFileSync } from "node:fs";
import { request } from "node:http";
import { join } from "node:path";
import test from "ava";
import { finished, spawnMuster, until } from "../../support/process.ts";
import { asController, codeOf, times } from "../../support/raw-client.ts";
import { http, labOn, sha256Of } from "../../support/raw-host.ts";
import { awaiting, fileWith, newLab, sh } from "../../support/real-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";
import { controllerOf, joinedOnlyBy, serverUrlOf, siblingOf, untilAllListed } from "./support.ts";

const mongo = await startReplicaSet();
const first = await startServer({ mongoUri: mongo.uri });
test.after.always(() => first.dispose().then(mongo.stop));

const learntBy = ({ stateDir }) => JSON.parse(readFileSync(join(stateDir, "identity.json"), "utf8")).server.learnt_urls;

test.serial("a rolling restart fails no task, though all joined before there was a second server", async (t) => {
  const labs = await times(2, () => newLab(t, first));
  const profile = fileWith(JSON.stringify(first.admin.profile));
  const script = `i=0; until [ -e ~/go ] || [ ! -d ~ ]; do echo $((i+=1)); sleep 0.1; done; echo last $i`;
  const runs = labs.map(({ deviceId }) =>
    spawnMuster(["run", "exec", "--device", deviceId, "--lease", "3s", "--profile", profile, "--", ...sh(script)]),
  );
  await Promise.all(runs.map((run) => run.waitFor(/^3$/m)));
  const second = await siblingOf(t, first);
  await until(() => labs.every((lab) => learntBy(lab)?.includes(second.url)));
  await until(() => JSON.parse(readFileSync(first.profilePath, "utf8")).urls.includes(second.url));

  for (const [server, other] of [
    [first, second],
    [second, first],
  ]) {
    await untilAllListed(first, second);
    t.is(await server.stop(), 0);
    for (const { hostId } of labs) await until(async () => (await serverUrlOf(other, hostId)) === other.url);
    await server.start();
    const seen = runs.map((run) => run.stdout().length);
    await until(() => runs.every((run, index) => run.stdout().length > seen[index]));
  }

  for (const lab of labs) lab.touch("go");
  for (const { code, stdout } of await Promise.all(runs.map(finished))) {
    const count = Number(/last (\d+)/.exec(stdout)?.[1]);
    t.is(code, 0);
    t.is(stdout, `${Array.from({ length: count }, (_, index) => `${index + 1}\n`).join("")}last ${count}\n`);
  }
  for (const lab of labs) {
    t.deepEqual(learntBy(lab).toSorted(), [first.url, second.url].toSorted());
    t.is((await first.admin.request("hosts/get", { host_id: lab.hostId })).conflict, null);
  }
});

test("a stopping server turns /readyz, finishes what it has begun, and refuses the rest as not begun", async (t) => {
  const server = await siblingOf(t, first);
  const lab = labOn(t, server);
  const [host, link] = await Promise.all([lab.host(), asController(server)]);
  const claim = host.link.ask("claim", { device_id: host.ids[0], wait_ms: 60_000 });
  const { key_id, secret } = server.admin.profile;
  const upload = request(`http://127.0.0.1:${server.httpPort}/v1/files/${sha256Of("halves")}`, {
    method: "PUT",
    headers: { authorization: `Bearer ${key_id}.${secret}`, expect: "100-continue" },
  });
  await once(upload, "continue");
  upload.write("hal");
  const action = `${lab.action}-unclaimed`;
  const submitting = times(20, async () => {
    const replies = [];
    do replies.push(await link.ask("tasks/submit", { action, selector: "" }));
    while (replies.at(-1).ok);
    return replies;
  });
  await until(() => server.db.collection("tasks").findOne({ action }));

  const exited = server.stop();
  const replies = (await submitting).flat();
  t.is((await http(server, "GET", "/readyz")).status, 503);
  t.like(await claim, { error: { code: "unavailable", try_elsewhere: true } });
  t.like(link.messages.at(-1).body, { request_id: null, error: { try_elsewhere: true } });
  t.is((await once(upload.end("ves"), "response"))[0].resume().statusCode, 200);
  t.is(await exited, 0);
  const stored = await first.db.collection("tasks").countDocuments({ action });
  t.is(replies.filter((reply) => codeOf(reply) === "ok").length, stored);
  t.is(await serverUrlOf(first, host.host_id), undefined);
});

test("a controller's requests all succeed across a stop, each exactly once, with no retries asked for", async (t) => {
  const server = await siblingOf(t, first);
  const controller = await controllerOf(t, server, first);
  const action = "across-a-stop";
  let answered = 0;
  const submitting = times(10, async () => {
    for (; controller.url === server.url; answered++)
      await controller.request("tasks/submit", { action, selector: "" });
  });
  await until(() => answered > 0);
  await Promise.all([server.stop(), submitting]);
  t.is(await first.db.collection("tasks").countDocuments({ action }), answered);
});

test("work goes on past a frozen server: for a new client, and for those that were connected to it", async (t) => {
  const server = await siblingOf(t, first);
  await untilAllListed(first, server);
  const lab = await newLab(t, joinedOnlyBy(server, first));
  const connected = await controllerOf(t, server);
  let output = "";
  const argv = sh(`echo before; ${awaiting("go")}; echo after`);
  const job = { action: "exec", device_id: lab.deviceId, params: { argv }, lease_ms: 6000 };
  const run = connected.run(job, { onOutput: ({ data, stream }) => (output += stream === "stdout" ? data : "") });
  await until(() => output);

  server.process.child.kill("SIGSTOP");
  const newcomer = await controllerOf(t, server, first);
  t.is(newcomer.url, first.url);
  t.like(await connected.upload(fileWith("past")), { sha256: sha256Of("past") });
  lab.touch("go");
  t.is((await run).state, "succeeded");
  t.is(output, "before\nafter\n");
});
