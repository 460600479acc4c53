import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { connect } from "node:net";
import { join } from "node:path";
import test from "ava";
import { finished, MAIN, spawnProgram } from "../../support/process.ts";
import { newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const asRoot = process.getuid() === 0 ? test.serial : test.skip;
const PYTHON = "/usr/bin/python3";
const as = (uid) => [`--reuid=${uid}`, `--regid=${uid}`, "--clear-groups"];
const [AGENT, STRANGER] = [65_534, 65_533];

/** Listens from a thread, on the forwarded port and on another, and echoes on the first. */
const ECHO = `
import os, socket, sys, threading
def serve():
    six = sys.argv[1] == "::"
    family = socket.AF_INET6 if six else socket.AF_INET
    port = int(os.environ["MUSTER_FORWARD"])
    listener = socket.create_server((sys.argv[1], port), family=family, dualstack_ipv6=six)
    another = socket.create_server(("127.0.0.1", 0))
    os.write(1, b"%d %d" % (port, another.getsockname()[1]))
    while True:
        with listener.accept()[0] as client: client.sendall(client.recv(99))
threading.Thread(target=serve).start()
`;
const echo = (name, address, more = {}) => ({ name, forward: "auto", run: [PYTHON, "-c", ECHO, address], ...more });

async function strangerConnects(port, timeout) {
  const script = `import socket; socket.create_connection(("127.0.0.1", ${port}), ${timeout})`;
  return (await finished(spawnProgram("setpriv", [...as(STRANGER), PYTHON, "-c", script], { cwd: "/" }))).code === 0;
}

asRoot("only a plain user's agent reaches its action's forwarded port, unless the config shares it", async (t) => {
  const actions = [echo("four", "127.0.0.1"), echo("six", "::"), echo("shared", "127.0.0.1", { share_forward: true })];
  // The agent may not take a socket from this process, as from none in a container without CAP_SYS_PTRACE.
  const sealed = {
    name: "sealed",
    forward: "auto",
    run: [PYTHON, "-c", `import ctypes; ctypes.CDLL(None).prctl(4, 0)${ECHO}`, "127.0.0.1"],
  };
  const lab = await newLab(t, server, { config: { actions: [...actions, sealed] } });
  await lab.agent.stop();
  execFileSync("chown", ["-R", `${AGENT}`, lab.home, join(lab.stateDir, "..")]);
  // It keeps one capability, to read a checkout in root's home.
  const reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"];
  const flags = ["--state-dir", lab.stateDir, "--config", join(lab.home, "agent.yaml"), "--same-host"];
  const env = { HOME: lab.home, PATH: "/usr/bin:/bin" };
  const agent = spawnProgram("setpriv", [...as(AGENT), ...reading, process.execPath, MAIN, "agent", ...flags], { env });
  t.teardown(() => agent.stop("SIGKILL"));
  await agent.waitFor("is online");

  for (const { name } of actions) {
    const task = await lab.submit(name);
    const { value } = await server.admin.logs(task.task_id, { follow: true }).next();
    t.regex(String(value.data), /^\d+ \d+$/);
    const [port, another] = String(value.data).split(" ");
    const shared = name === "shared";
    t.is(await strangerConnects(port, shared ? 60 : 1), shared, name);
    t.true(await strangerConnects(another, 60), "its other ports are left alone");
    const forward = await server.admin.forward(task.task_id);
    const client = connect(forward.port, "127.0.0.1");
    client.write("ping");
    t.is(String((await once(client, "data"))[0]), "ping");
    client.destroy();
    await forward.close();
    await lab.cancel(task);
    await lab.ended(task);
  }
  const refused = await lab.run("sealed");
  t.like(refused, { cause: "lab", stdout: "" });
  t.regex(refused.message, /cannot close port \d+ to its other users .*EPERM.*share_forward/);
});
