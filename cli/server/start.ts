import { readFile } from "node:fs/promises";
import { hostname } from "node:os";
import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { createSecureContext, type SecureContextOptions } from "node:tls";
import type { Logger } from "pino";
import { type Broker, startBroker } from "../../broker/index.ts";
import { ServerCertificates } from "../../control-plane/ca/server-certificates.ts";
import { openDataFolder } from "../../control-plane/data-folder.ts";
import { type HttpServer, startHttp } from "../../control-plane/http/server.ts";
import { mqttUpgrade } from "../../control-plane/http/websocket.ts";
import { startControlPlane } from "../../control-plane/index.ts";
import { startPrivateMongod } from "../../control-plane/mongod/index.ts";
import { Database } from "../../control-plane/storage/database.ts";
import { isOutage } from "../../control-plane/storage/outages.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { MQTT_PATH } from "../../schemas/protocol/http.ts";
import { STREAM_PATH } from "../../schemas/protocol/stream-constants.ts";
import { keepInspectorClosed } from "../../system/disable-debugger.ts";
import { lockFolder } from "../../system/folder-lock.ts";
import { ifSlow } from "../../system/slow-waits.ts";
import { cacheDir } from "../../system/user-folders.ts";
import { print, printToStderr } from "../terminal.ts";
import { readTokenFile } from "../tokens/token-file.ts";
import { type Addresses, workOutAddresses } from "./addresses.ts";
import type { ServerFlags } from "./flags.ts";

const DAY_MS = 86_400_000;
/** The longest that a stopping server waits for its clients. */
const DRAIN_MS = 15_000;

export interface RunningServer {
  addresses: Addresses;
  port: number;
  /** Of the oldest CA in force, which an agent knows whether or not it has the new one yet. */
  fingerprint: string;
}

async function readBrowserCertificate({ httpsCert, httpsKey }: ServerFlags): Promise<SecureContextOptions | undefined> {
  if (!httpsCert && !httpsKey) return undefined;
  if (!httpsCert || !httpsKey) throw new Problem("--https-cert and --https-key go together. Give both.");
  try {
    const tls = { cert: await readFile(httpsCert), key: await readFile(httpsKey) };
    createSecureContext(tls);
    return tls;
  } catch (error) {
    throw new Problem(`Cannot use ${httpsCert} with ${httpsKey} (${messageOf(error)}). Give a PEM chain and its key.`);
  }
}

/** Any process can read a command line, an action included. The folder stays in it, since agents look for it there. */
function hidePassword({ mongodbUri, dataDir }: ServerFlags): void {
  if (!mongodbUri?.includes("@") || !process.argv.some((word) => word.includes(mongodbUri))) return;
  process.title = `muster-server --data-dir=${dataDir}`;
}

/** Starts every part of a server, runs `work` while it serves, and then stops them in reverse, come what may. */
export async function withServer(
  flags: ServerFlags,
  { log, signal }: { log: Logger; signal: AbortSignal },
  work: (server: RunningServer) => Promise<void>,
): Promise<void> {
  keepInspectorClosed();
  hidePassword(flags);
  const dataDir = resolve(flags.dataDir);
  const addresses = workOutAddresses(flags.listen, flags.advertise);
  const browserTls = await readBrowserCertificate(flags);
  const configuredTokens = flags.tokensFile ? await readTokenFile(flags.tokensFile) : [];
  const stops: (() => unknown)[] = [];
  try {
    stops.push(lockFolder(dataDir, "server", "--data-dir").release);
    const folder = await openDataFolder(dataDir);

    let uri = flags.mongodbUri;
    if (!uri) {
      const mongod = await startPrivateMongod({ dataDir, cacheDir, report: printToStderr, signal, longLived: true });
      stops.push(mongod.stop);
      uri = mongod.uri;
    }
    const database = await ifSlow(Database.open(uri, `${hostname()} ${dataDir}`), () =>
      printToStderr(
        "Waiting for the database. After an upgrade it is migrated first, which takes longer with many files.",
      ),
    );
    stops.push(() => database.close());

    let broker: Broker | undefined;
    let http: HttpServer | undefined;
    const controlPlane = await startControlPlane({
      database,
      folder,
      registration: flags.registration,
      heartbeatMs: flags.heartbeatSeconds * 1000,
      endpoints: () => ({
        urls: addresses.advertisedUrls(broker?.port ?? flags.port),
        httpPort: http?.port ?? flags.httpPort,
        plainHttp: addresses.loopback && !browserTls,
      }),
      retention: { filesMs: flags.keepFiles ?? 30 * DAY_MS, tasksMs: flags.keepTasks },
      mongodDataDir: flags.mongodbUri ? undefined : dataDir,
      log,
    }).catch((error: unknown) => {
      if (!isOutage(error)) throw error;
      throw new Problem(`MongoDB stopped answering while the server started (${messageOf(error)}). Start it again.`);
    });
    stops.push(() => controlPlane.stop(async () => broker?.close()));
    await controlPlane.acceptTokens(configuredTokens, Math.ceil((flags.tokensTtl ?? DAY_MS) / 1000));

    const { authorities } = controlPlane;
    const certificates = new ServerCertificates(addresses.certificateNames);
    await authorities.follow((inForce) => certificates.issue(inForce));
    const { listen: host } = flags;
    const { tls, contextFor } = certificates;
    const upgrades = {
      [STREAM_PATH]: controlPlane.streams,
      [MQTT_PATH]: mqttUpgrade((stream, socket) => (broker ? broker.accept(stream, socket) : socket.destroy())),
    };
    const plain = addresses.loopback;
    http = await startHttp({
      host,
      port: flags.httpPort,
      tls,
      contextFor,
      browserTls,
      plain,
      app: controlPlane.http,
      upgrades,
    });
    stops.push(http.close);
    const onError = (error: Error): void => log.error({ err: error }, "Cannot accept a connection");
    const { gateway } = controlPlane;
    broker = await startBroker({ host, port: flags.port, tls, contextFor, gateway, serveHttp: http.accept, onError });
    controlPlane.startDeadlines();
    const { port, useCertificate, drain } = broker;
    const drained = (): Promise<void> => controlPlane.drain(drain).then(http?.idle);
    stops.push(() => Promise.race([drained(), sleep(DRAIN_MS, undefined, { ref: false })]));
    const useCertificates = (): void => {
      useCertificate(certificates.tls);
      http?.useCertificate(certificates.tls);
    };
    // The CA may have been retired while the ports were opened.
    if (certificates.tls !== tls) useCertificates();
    certificates.onChange(() => {
      useCertificates();
      log.info("Renewed the server's certificate");
    });
    stops.push(certificates.keepRenewing());

    const mqttUrl = addresses.localUrl("mqtts", port);
    const listServers = (): Promise<void> => folder.saveAdminProfile([...new Set([mqttUrl, ...controlPlane.urls()])]);
    let listed = listServers();
    controlPlane.onServers(() => {
      listed = listed.then(listServers).catch((error: unknown) => log.warn(messageOf(error)));
    });
    await listed;
    print(
      `Muster is ready on ${mqttUrl} and ${addresses.localUrl(plain && !browserTls ? "http" : "https", http.port)}`,
    );
    await work({ addresses, port, fingerprint: authorities.oldest.fingerprint });
  } catch (error) {
    if (!signal.aborted) throw error;
  } finally {
    for (const stop of stops.reverse()) await stop();
  }
}
