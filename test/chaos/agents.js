// Many real agents in one process. Usage: agents.js FOLDER DETOURS. Each line of input, `NAME JOIN`, starts one. Their
// history goes to standard output, which a full disk does not touch. DETOURS is JSON: for a port, the relay's to use.
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import tls from "node:tls";
import pino from "pino";
import { runAgent } from "../../dist/agent/index.js";
import { Connection } from "../../dist/client/transport/connection.js";
import { HostRefused, Problem } from "../../dist/schemas/errors.js";
import { now, record } from "./recorder.js";

const [folder, detours] = [process.argv[2], JSON.parse(process.argv[3])];
const write = (entry) => process.stdout.write(`${JSON.stringify(entry)}\n`);
const log = pino({ level: "error" }, process.stderr);
// A server cannot advertise another HTTP port than its own, so files are sent to their slow link from here.
const { connect } = tls;
tls.connect = (options) => connect({ ...options, port: detours[options.port] ?? options.port });
record(Connection, write);
process.on("SIGXFSZ", () => {});
// Actions keep the true time.
delete process.env.LD_PRELOAD;

/** Like the systemd unit, it starts an agent again unless the server has refused the host. */
async function supervise(name, joinString) {
  const place = { stateDir: join(folder, "hosts", name), configFile: join(folder, "agent.yaml") };
  const onOnline = ({ host_id }) => write({ op: "online", name, who: host_id, ended: now() });
  for (;;) {
    try {
      await runAgent({ ...place, join: joinString, name, log, onOnline, signal: new AbortController().signal });
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      write({ op: "exit", name, refused: error instanceof HostRefused, message: error.message, ended: now() });
      if (error instanceof HostRefused) return;
    }
    await sleep(1000);
  }
}

for await (const line of createInterface(process.stdin)) void supervise(...line.split(" "));
process.exit();
