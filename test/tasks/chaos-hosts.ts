// Several real agents in one process. Usage: chaos-hosts.ts FOLDER NAME=JOIN...
import { appendFileSync } from "node:fs";
import { join } from "node:path";
import pino from "pino";
import { runAgent } from "../../agent/index.ts";
import { Connection } from "../../client/connection.ts";

const [folder, ...hosts] = process.argv.slice(2);

// Only listens in: each result that the server acknowledges is written down, on the host's side.
const { request } = Connection.prototype;
Connection.prototype.request = async function (operation, fields, timeoutMs) {
  const reply = await request.call(this, operation, fields, timeoutMs);
  if (operation === "result") appendFileSync(join(folder, "acknowledged"), `${JSON.stringify(fields)}\n`);
  return reply;
};

await Promise.all(
  hosts.map((host) => {
    const [, name, joinString] = /^(.*?)=(.*)$/.exec(host);
    return runAgent({
      stateDir: join(folder, name),
      configFile: join(folder, "agent.yaml"),
      join: joinString,
      log: pino({ level: "error" }),
      signal: new AbortController().signal,
    });
  }),
);
