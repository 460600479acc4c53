import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { mkdirSync, readFileSync } from "node:fs";
import { userInfo } from "node:os";
import { join } from "node:path";
import test from "ava";
import { RESERVE } from "../../support/consoles.ts";
import {
  finished,
  freePort,
  MAIN,
  runMuster,
  spawnMuster,
  spawnProgram,
  tempDir,
  until,
} from "../../support/process.ts";
import { fileWith, newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const env = { MUSTER_PROFILE: server.profilePath };
const { username, uid } = userInfo();
const held = async () => (await server.admin.request("reservations/list", {})).items;

function newKey() {
  const path = join(tempDir(), "key");
  execFileSync("ssh-keygen", ["-q", "-t", "ed25519", "-N", "", "-f", path]);
  return path;
}

/** Two boards, each an sshd with a host key of its own, and a user who has never logged in to either. */
async function newBoards(t) {
  const [identity, knownHosts] = [newKey(), fileWith("")];
  // As root, sshd needs this folder, which its service would make.
  if (uid === 0) mkdirSync("/run/sshd", { recursive: true });
  const config = fileWith(
    `AuthorizedKeysFile ${identity}.pub\nStrictModes no\nPasswordAuthentication no\nPidFile none\nSubsystem sftp internal-sftp\n`,
  );
  const board = async (name) => {
    const port = await freePort();
    const args = ["-D", "-e", "-f", config, "-h", newKey(), "-o", `ListenAddress=127.0.0.1:${port}`];
    const sshd = spawnProgram("/usr/sbin/sshd", args);
    t.teardown(() => sshd.stop());
    await sshd.waitFor("Server listening");
    return { name, driver: "none", vars: { port }, services: { ssh: "127.0.0.1:{vars.port}" } };
  };
  const devices = await Promise.all(["one", "two"].map((name) => board(`${name}-${randomBytes(3).toString("hex")}`)));
  const lab = await newLab(t, server, { config: { devices, actions: [RESERVE] } });
  const enrolled = await lab.devices();
  const boards = devices.map((device) => ({ ...enrolled.find(({ name }) => name === device.name), ...device }));
  const options = ["-i", identity, "-o", `UserKnownHostsFile=${knownHosts}`, "-o", "BatchMode=yes"];
  return { boards, options, knownHosts };
}

test.serial("muster ssh reserves a board, passes the exit code on, and keeps boards' host keys apart", async (t) => {
  const { boards, options, knownHosts } = await newBoards(t);
  for (const { name, vars } of boards) {
    const result = await runMuster(["ssh", `${username}@${name}`, ...options, "--", "echo $SSH_CONNECTION; exit 7"], {
      env,
    });
    t.is(result.code, 7, result.stderr);
    t.regex(result.stdout, new RegExp(` ${vars.port}\n$`));
  }
  for (const { device_id } of boards)
    t.regex(String(execFileSync("ssh-keygen", ["-F", `${device_id}.muster`, "-f", knownHosts])), /ssh-ed25519/);
  await until(async () => (await held()).length === 0);
  const unknown = await runMuster(["ssh", boards[0].name, "--service", "telnet"], { env });
  t.is(unknown.code, 125);
  t.regex(unknown.stderr, /has no service telnet\. It has: ssh\./);
});

test.serial("muster ssh uses the reservation that it is in, and ends with it", async (t) => {
  const { boards, options } = await newBoards(t);
  const board = await server.admin.reserve({ device_id: boards[0].device_id });
  const session = spawnMuster(["ssh", "-l", username, ...options, "--", "cat"], {
    env: { ...env, MUSTER_RESERVATION: board.id },
    stdio: "pipe",
  });
  session.child.stdin.write("there and back\n");
  await session.waitFor("there and back");
  await board.release();
  t.is(await session.exited, 125, session.stderr());
  t.regex(session.stderr(), /was released/);
});

test.serial("the manual's ProxyCommand serves scp without a reservation, and rsync inside one", async (t) => {
  const { boards, options } = await newBoards(t);
  const manual = readFileSync(new URL("../../../docs/services.md", import.meta.url), "utf8");
  const [stanza] = /^Host \*\.muster\n[^`]*/m.exec(manual);
  const config = fileWith(stanza.replace("ProxyCommand muster", `ProxyCommand ${process.execPath} ${MAIN}`));
  const content = randomBytes(3 * 2 ** 20);
  const [there, back] = [join(tempDir(), "there"), join(tempDir(), "back")];
  const { name, device_id } = boards[1];

  const copy = ["-F", config, ...options, fileWith(content), `${name}.muster:${there}`];
  const scp = await finished(spawnProgram("scp", copy, { env }));
  t.is(scp.code, 0, scp.stderr);
  t.notRegex(scp.stderr, /muster: /);
  t.deepEqual(
    (await held()).filter(({ state }) => state === "held"),
    [],
  );

  const rsync = ["rsync", "-e", ["ssh", "-F", config, ...options].join(" "), `${device_id}.muster:${there}`, back];
  const result = await runMuster(["reserve", name, "--", ...rsync], { env });
  t.is(result.code, 0, result.stderr);
  t.true(readFileSync(back).equals(content));
});
