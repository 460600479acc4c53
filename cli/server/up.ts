import { resolve } from "node:path";
import { hasIdentity, type OnlineHost, runAgent } from "../../agent/index.ts";
import { formatJoinString } from "../../schemas/protocol/join-string.ts";
import { shellWord } from "../../schemas/text.ts";
import { createLogger } from "../logger.ts";
import { dashboardLink } from "../monitoring/dashboard.ts";
import { collect, withController } from "../remote/requests.ts";
import { describeDevicePresence, printTable } from "../remote/tables.ts";
import { musterCommand } from "../self-invocation.ts";
import { stopSignal } from "../stop-signal.ts";
import { escapeControls, print } from "../terminal.ts";
import type { UpFlags } from "./flags.ts";
import { type RunningServer, withServer } from "./start.ts";

const LOCAL_TOKEN_SECONDS = 600;

async function localToken({ dataDir }: UpFlags): Promise<string> {
  const fields = { ttl_seconds: LOCAL_TOKEN_SECONDS };
  return (await withController({ dataDir }, (controller) => controller.request("tokens/create", fields))).token;
}

/** Each command names the program and the profile in full, since a fresh shell has neither on its path. */
function printNextSteps(flags: UpFlags, { addresses }: RunningServer): void {
  const muster = musterCommand();
  const profile = `--profile ${shellWord(resolve(flags.dataDir, "admin.json"))}`;
  print("\nTry next, in another terminal:");
  for (const command of ["hosts list", "devices list"]) print(`  ${muster} ${command} ${profile}`);
  if (flags.simulated) {
    const firmware = shellWord(`firmware=${resolve(flags.dataDir, "ca.pem")}`);
    print(`  ${muster} run flash-and-test --on board=simulated --file ${firmware} ${profile}`);
  }
  print("\nTo add another machine, make a token. This prints the command to run there:");
  print(`  ${muster} token create ${profile}`);
  if (addresses.loopback) {
    const again = process.env.npm_lifecycle_event === "start" ? "npm start --" : "muster up";
    print(
      `Only this machine can connect for now. To let others in, stop with Ctrl-C and use \`${again} --listen 0.0.0.0\`.`,
    );
  }
}

async function welcome(flags: UpFlags, server: RunningServer, { host_id }: OnlineHost): Promise<void> {
  await withController({ dataDir: flags.dataDir }, async (controller) => {
    const host = await controller.request("hosts/get", { host_id });
    const devices = await collect(controller.list("devices/list", { host_id }));
    print(escapeControls(`This machine, ${host.name}, is online as ${host_id} with ${devices.length} devices.`));
    if (devices.length === 0) return;
    print();
    printTable(devices, {
      DEVICE: ({ device_id }) => device_id,
      NAME: ({ name }) => name,
      DRIVER: ({ driver }) => driver.type,
      PRESENCE: describeDevicePresence,
    });
  });
  const { url } = await withController({ dataDir: flags.dataDir }, dashboardLink);
  print(`\nOpen the dashboard with this one-time link, or get another from \`muster dashboard\`:\n  ${url}`);
  printNextSteps(flags, server);
}

/** A server, and an agent that joins it the way any host does. The agent's state is in the server's data folder. */
export function up(flags: UpFlags): Promise<void> {
  const signal = stopSignal();
  const log = createLogger("warn");
  const stateDir = resolve(flags.dataDir, "agent");
  return withServer(flags, { log, signal }, async (server) => {
    // MongoDB has been downloaded by now, and what follows connects to this very process.
    process.env.no_proxy = "*";
    const token = (await hasIdentity(stateDir)) ? undefined : await localToken(flags);
    const urls = [server.addresses.localUrl("mqtts", server.port)];
    let welcomed: Promise<void> | undefined;
    await runAgent({
      stateDir,
      join: formatJoinString({ urls, fingerprint: server.fingerprint, token }),
      configFile: flags.config,
      dataDir: resolve(flags.dataDir),
      simulated: flags.simulated,
      log,
      signal,
      onOnline: (host) => {
        welcomed ??= welcome(flags, server, host).catch((error: unknown) => log.warn({ err: error }, "Cannot list"));
      },
    });
    await welcomed;
  });
}
