import { readFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { finished, spawnMuster, until } from "../../support/process.ts";
import { times } from "../../support/raw-client.ts";
import { sha256Of } from "../../support/raw-host.ts";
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
