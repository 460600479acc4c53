import { randomUUID } from "node:crypto";
import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import { newMachine, proxyTo } from "./agent.ts";
import { tempDir, until } from "./process.ts";
import { fakeMachine } from "./sysfs.ts";

export const BOARD = { name: "board", driver: "simulated" };
export const EXEC = { name: "exec", builtin: "exec" };
export const sh = (script) => ["sh", "-c", script];

/** A zombie is dead: in a container, nothing may ever reap it. */
export function isRunning(pid) {
  try {
    return !/\) Z /.test(readFileSync(`/proc/${pid}/stat`, "utf8"));
  } catch {
    return false;
  }
}

export function fileWith(content, name = randomUUID()) {
  const path = join(tempDir(), name);
  writeFileSync(path, content);
  return path;
}

/**
 * A real agent of a real server, by default with one simulated board on which any command may run. Its programs find
 * a folder to share with the test in $HOME. Files cannot pass through the proxy.
 */
export async function newLab(
  t,
  server,
  { config = {}, proxied = false, link = undefined, machine = fakeMachine(), env = {}, spawn = undefined } = {},
) {
  const home = tempDir();
  const configFile = join(home, "agent.yaml");
  const save = (content) =>
    writeFileSync(
      configFile,
      typeof content === "string"
        ? content
        : JSON.stringify({ devices: [BOARD], actions: [EXEC], sandbox: { write: ["~"] }, ...content }),
    );
  save(config);
  const host = newMachine(t, { ...machine.env, HOME: home, ...env }, spawn);
  const proxy = proxied ? await proxyTo(t, server) : undefined;
  const { token, join: direct } = await server.admin.request("tokens/create", {});
  const ask = (operation, fields) => server.admin.request(operation, fields, { retryMs: 30_000 });
  const attemptsDir = join(host.stateDir, "attempts");

  const lab = {
    home,
    proxy,
    machine,
    save,
    stateDir: host.stateDir,
    agent: undefined,
    hostId: "",
    deviceId: "",
    launch() {
      lab.agent = host.start("--join", link?.join(direct) ?? proxy?.join(token) ?? direct, "--config", configFile);
      return lab.agent;
    },
    devices: async () => (await ask("devices/list", { host_id: lab.hostId })).items,
    device: () => ask("devices/get", { device_id: lab.deviceId }),
    submit: (action, fields = {}) => ask("tasks/submit", { action, device_id: lab.deviceId, ...fields }),
    start: (script, fields = {}) => lab.submit("exec", { params: { argv: sh(script) }, ...fields }),
    get: ({ task_id }) => ask("tasks/get", { task_id }),
    cancel: ({ task_id }) => ask("tasks/cancel", { task_id }),

    /** The task once it has ended, with its last attempt's fields and its log. */
    async ended(submitted) {
      const task = await until(async () => {
        const now = await lab.get(submitted);
        return isFinal(now.state) && !now.attempts.some(({ uploading }) => uploading) && now;
      });
      const parts = [];
      for await (const part of server.admin.logs(task.task_id, { follow: true })) parts.push(part);
      const text = (...streams) =>
        String(Buffer.concat(parts.filter(({ stream }) => streams.includes(stream)).map(({ data }) => data)));
      const log = { stdout: text("stdout"), stderr: text("stderr"), remarks: text("muster") };
      return { ...task, ...task.attempts.at(-1), cause: task.cause, ...log, task };
    },
    run: async (action, fields) => lab.ended(await lab.submit(action, fields)),
    sh: async (script, fields) => lab.ended(await lab.start(script, fields)),

    read: (name) => (existsSync(join(home, name)) ? readFileSync(join(home, name), "utf8") : ""),
    touch: (name) => writeFileSync(join(home, name), ""),
    /** Waits for a program to write its process id to a file. It is killed when the test ends. */
    async pid(name = "pid") {
      const pid = Number(await until(() => lab.read(name).endsWith("\n") && lab.read(name)));
      t.teardown(() => isRunning(pid) && process.kill(pid, "SIGKILL"));
      return pid;
    },
    attemptFolders: () => (existsSync(attemptsDir) ? readdirSync(attemptsDir) : []),
  };
  lab.hostId = await lab.launch().online();
  lab.deviceId = (await lab.devices())[0]?.device_id;
  return lab;
}

/** Shell that waits until the test touches a file, or removes the folder. */
export const awaiting = (name) => `while [ -d ~ ] && [ ! -e ~/${name} ]; do sleep 0.05; done`;
