import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import type { ExecutionContext } from "ava";
import { runMuster, spawnMuster, tempDir } from "./process.ts";
import { startProxy } from "./proxy.ts";
import type { startServer } from "./server.ts";

type Server = Awaited<ReturnType<typeof startServer>>;

const ONLINE = /Host (\w+) is online/;

/** Lets a file size limit stand for a full disk: writes fail, and the signal that comes with the limit is ignored. */
export const SURVIVE_SIZE_LIMIT = { NODE_OPTIONS: "--import=data:text/javascript,process.on('SIGXFSZ',()=>{})" };

export function writeTree(root: string, files: Record<string, string>) {
  for (const [path, content] of Object.entries(files)) {
    mkdirSync(dirname(join(root, path)), { recursive: true });
    writeFileSync(join(root, path), content);
  }
}

/**
 * A state folder and hardware of its own, on which real agents run. They are killed when the test ends. `spawn` starts
 * `muster` for them.
 */
export function newMachine(t: ExecutionContext, extraEnv: Record<string, string> = {}, spawn = spawnMuster) {
  const stateDir = join(tempDir(), "state");
  const hardwareRoot = tempDir();
  const identityFile = join(stateDir, "identity.json");
  const env = { MUSTER_HARDWARE_ROOT: hardwareRoot, ...extraEnv };
  const command = (args: string[]) => ["agent", ...args, "--state-dir", stateDir];

  function start(...args: string[]) {
    const agent = spawn(command(args), { env });
    t.teardown(() => agent.stop("SIGKILL"));
    /** Resolves with the host's id. */
    const online = async (): Promise<string> => (await agent.waitFor(ONLINE))[1];
    return { ...agent, online };
  }

  return {
    stateDir,
    hardwareRoot,
    identityFile,
    start,
    /** For a command that ends by itself. */
    run: (...args: string[]) => runMuster(command(args), { env }),
    /** Runs an agent until it is online, stops it, and returns the host's id. */
    async visit(...args: string[]) {
      const agent = start(...args);
      const hostId = await agent.online();
      await agent.stop();
      return hostId;
    },
    identity: () => JSON.parse(readFileSync(identityFile, "utf8")),
    setSerial: (serial: string) => writeTree(hardwareRoot, { "sys/class/dmi/id/product_serial": `${serial}\n` }),
  };
}

export async function proxyTo(t: ExecutionContext, server: Server) {
  const proxy = await startProxy(server);
  t.teardown(() => proxy.close());
  return proxy;
}

/** Short ways to ask the server what became of an agent. */
export function fleetOf(server: Server) {
  return {
    newToken: (terms = {}) => server.admin.request("tokens/create", terms),
    token: (tokenId: string) => server.admin.request("tokens/resolve", { reference: tokenId }),
    host: (hostId: string) => server.admin.request("hosts/get", { host_id: hostId }),
    hostCount: async () => (await server.admin.request("hosts/list", { limit: 1000 })).items.length,
    async deviceIds(hostId: string) {
      const { items } = await server.admin.request("devices/list", { host_id: hostId });
      return items.map((device) => device.device_id).sort();
    },
  };
}

export const occurrences = (text: string, part: string) => text.split(part).length - 1;
