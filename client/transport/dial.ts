import type { Profile } from "../../schemas/entities/profile.ts";
import { isRetryable, MusterError } from "../../schemas/errors.ts";
import { ignoring, isProblem } from "../../system/bugs.ts";
import { Connection, type ConnectionOptions } from "./connection.ts";
import { type Endpoint, logInToAny } from "./failover.ts";
import { FailoverMonitor } from "./failover-monitor.ts";
import { LiveProfile } from "./live-profile.ts";
import type { ServerList } from "./server-list.ts";

const TIMING = { headStartMs: 1000, timeoutMs: 10_000 };
/** How often a server is asked for the list of servers and the CA, which also shows whether it still serves. */
const CHECK_MS = 3000;
/** Controllers are few, and a request is waiting, so each failover round may probe several servers. */
const PROBES = 4;

export interface MonitoredConnection {
  connection: Connection<"controller">;
  monitor: FailoverMonitor;
}

function pollServerInfo(connection: Connection<"controller">, servers: ServerList, profile: Profile): void {
  const check = (): void =>
    void connection
      .request("server/info", {}, CHECK_MS)
      .then((info) => {
        servers.learn(info.servers, connection.url);
        if (profile instanceof LiveProfile) void profile.follow(connection, info.ca);
      })
      .catch(ignoring(isProblem));
  const timer = setInterval(check, CHECK_MS).unref();
  void connection.closed.then(() => clearInterval(timer));
  check();
}

/** Connects as a controller to the first server that accepts. The monitor closes the connection to fail over. */
export async function dial(
  profile: Profile,
  servers: ServerList,
  options: Pick<ConnectionOptions<"controller">, "onMessage" | "signal"> = {},
): Promise<MonitoredConnection> {
  const { ca, key_id, secret } = profile;
  const urls = servers.inOrder();
  const failures = new Map<string, unknown>();
  async function logIn(endpoint: Endpoint): Promise<MonitoredConnection> {
    const credential = { id: key_id, secret };
    const connection = await Connection.open({ ...endpoint, ...options, credential, scope: "controller" });
    servers.prefer(endpoint.url);
    pollServerInfo(connection, servers, profile);
    return { connection, monitor: new FailoverMonitor(connection, servers, PROBES) };
  }
  const connected = await logInToAny(urls, failures, { ...TIMING, ca, logIn, signal: options.signal });
  if (connected) return connected;
  const errors = urls.flatMap((url) => failures.get(url) ?? []);
  throw (
    errors.find(isRetryable) ?? errors[0] ?? new MusterError("unavailable", "The attempt to connect was abandoned.")
  );
}
