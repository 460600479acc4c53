// Many real agents in one process. Usage: agents.js FOLDER DISK DETOURS. Each line of input, `NAME JOIN`, starts one.
// Their state goes on DISK, and their history to standard output. DETOURS is JSON: for a port, the one to dial instead.

import net from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import pino from "pino";
import { runAgent } from "../../agent/index.ts";
import { Connection } from "../../client/transport/connection.ts";
import { HostRefused, Problem } from "../../schemas/errors.ts";
import { now, record } from "./recorder.js";

const [folder, disk, detours] = [process.argv[2], process.argv[3], JSON.parse(process.argv[4])];
const write = (entry) => process.stdout.write(`${JSON.stringify(entry)}\n`);
const log = pino({ level: "error" }, process.stderr);
// Every agent learns the same addresses, so each process is put behind its own link from here.
const { connect } = net;
net.connect = (options) => connect({ ...options, port: detours[options.port] ?? options.port });
record(Connection, write);
// Actions keep the true time.
delete process.env.LD_PRELOAD;

/** Like the systemd unit, it starts an agent again unless the server has refused the host. */
async function supervise(name, joinString) {
  const place = { stateDir: join(disk, name), configFile: join(folder, "agent.yaml") };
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
