import { randomBytes } from "node:crypto";
import { readdirSync, statSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import test from "ava";
import { connect } from "../../../client/index.ts";
import { fleetOf, newMachine } from "../../support/agent.ts";
import { until } from "../../support/process.ts";
import { awaiting, isRunning, newLab } from "../../support/real-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import {
  anotherDatabase,
  databaseAt,
  muster,
  newFile,
  newFolder,
  resultsOf,
  serve,
  succeeds,
} from "../../support/stored.ts";

test("a working fleet moves from the private mongod to a replica set, and back", async (t) => {
  const startingSet = startReplicaSet({ members: 1 });
  t.teardown(async () => (await startingSet).stop());
  const oldPlace = { dataDir: newFolder() };
  const old = await serve(t, oldPlace);
  // The helpers ask whichever server is current.
  let current = old.admin;
  const admin = { request: (...words) => current.request(...words), logs: (...words) => current.logs(...words) };
  const fleet = fleetOf({ admin });
  const [rotating, absent, lateHost] = [newMachine(t), newMachine(t), newMachine(t)];
  const [lab, rotatingId, absentId] = await Promise.all([
    newLab(t, { admin }),
    rotating.visit("--simulated", "--join", (await fleet.newToken()).join),
    absent.visit("--join", (await fleet.newToken()).join),
  ]);
  const rotatingDevices = await fleet.deviceIds(rotatingId);

  // The file takes more than one page of pieces.
  writeFileSync(join(lab.home, "image"), randomBytes(5 * 1024 * 1024));
  const done = await lab.sh('echo flashed; cp ~/image "$MUSTER_OUT_DIR/image"');
  const results = await resultsOf(old.admin, done.task_id);
  t.deepEqual(Object.keys(results.files), ["image"]);
  const running = await lab.start(`echo $$ >> ~/pid; ${awaiting("go")}`);
  const pid = await lab.pid();
  const queued = await lab.start("touch ~/queued");
  const unspent = await fleet.newToken();
  await admin.request("dashboard/link", {});

  const file = newFile();
  t.regex(await succeeds(muster("backup", file, oldPlace)), /3 devices, 3 tasks and 1 file\./);
  t.is(statSync(file).mode & 0o777, 0o600);
  t.deepEqual(readdirSync(dirname(file)), ["fleet.backup"]);

  await admin.request("hosts/rotate", { host_id: rotatingId });
  const rotator = rotating.start("--simulated");
  await Promise.all([rotator.waitFor("Rotated"), lateHost.visit("--join", unspent.join)]);
  await Promise.all([rotator.stop(), old.process.stop()]);
  // The action ends while no server is up. The restored one would tell its host to stop it.
  lab.touch("go");
  await until(() => !isRunning(pid));

  const newPlace = { dataDir: newFolder(), uri: (await startingSet).uri };
  const said = await succeeds(muster("restore", file, newPlace));
  t.regex(said, /Cancelled 2 unfinished tasks and 1 unspent token,/);
  t.regex(said, /Revocations must be repeated/);
  const db = databaseAt(t, newPlace.uri);
  for (const name of ["hosts", "devices"]) {
    t.is(await db.collection(name).countDocuments({ "state.presence": "online" }), 0);
  }
  for (const name of ["logins", "servers"]) t.is(await db.collection(name).countDocuments(), 0);

  await serve(t, newPlace, { port: old.port });
  current = await connect(join(oldPlace.dataDir, "admin.json"));
  t.teardown(() => current.close());
  t.deepEqual(await resultsOf(current, done.task_id), results);
  for (const task of [running, queued]) {
    const { state, history } = await lab.get(task);
    t.is(state, "cancelled");
    t.like(
      history.find(({ to }) => to === "cancelled"),
      { cause: "the server was restored from a backup" },
    );
  }
  t.is((await fleet.token(unspent.token_id)).state, "cancelled");
  t.like(await fleet.host(absentId), { state: "active", online: false });

  // The agent that ran throughout finds the new server by itself, and reports the attempt that was cancelled.
  t.like(await lab.sh("test ! -e ~/queued"), { state: "succeeded", host_id: lab.hostId, device_id: lab.deviceId });
  t.like(await lab.get(running), { state: "cancelled", attempts: [{ late: { outcome: "succeeded" } }] });
  t.regex(lab.read("pid"), /^\d+\n$/);

  const recovery = await fleet.newToken({ recovers: rotatingId });
  const [recoveredId, rejoinedId, copied] = await Promise.all([
    rotating.visit("--simulated", "--join", recovery.join),
    lateHost.visit("--join", (await fleet.newToken()).join),
    newMachine(t).run("--join", unspent.join),
  ]);
  t.is(recoveredId, rotatingId);
  t.deepEqual(await fleet.deviceIds(rotatingId), rotatingDevices);
  t.is((await fleet.host(rejoinedId)).state, "active");
  t.regex(copied.stderr, /cancelled/);
  t.is(await fleet.hostCount(), 4);

  const [second, third] = [newFile(), newFile()];
  const [privatePlace, lastPlace] = [
    { dataDir: newFolder() },
    { dataDir: newFolder(), uri: anotherDatabase(newPlace.uri) },
  ];
  await succeeds(muster("backup", second, newPlace));
  await succeeds(muster("restore", second, privatePlace));
  // With no server running, the backup starts the private mongod itself.
  await succeeds(muster("backup", third, privatePlace));
  await succeeds(muster("restore", third, lastPlace));
  for (const name of ["tasks", "logs", "files", "file_pages", "file_pieces", "tokens", "keys", "audit"]) {
    const [before, after] = await Promise.all(
      [db, databaseAt(t, lastPlace.uri)].map((each) => each.collection(name).find().sort("_id").toArray()),
    );
    t.not(before.length, 0, name);
    t.true(JSON.stringify(before) === JSON.stringify(after), name);
  }
});
