import { createServer, type Socket } from "node:net";
import type { WebSocket } from "ws";
import { messageOf, Problem } from "../../schemas/errors.ts";
import type { StreamRequest } from "../../schemas/protocol/stream.ts";
import { listen } from "../../system/listen.ts";
import { ifSlow } from "../../system/slow-waits.ts";
import type { ControllerApi } from "../transport/controller-api.ts";
import { addressToBind, requireSameUser } from "./local-access.ts";
import { openStream } from "./open-stream.ts";
import { ComPort } from "./rfc2217/com-port.ts";
import type { ConsoleOptions, SerialConsole } from "./serial-console.ts";
import { pipeToTcp } from "./stream-socket.ts";

const LOOPBACK = "127.0.0.1";
/** Enough for a host that is being listened on. Node takes milliseconds to compile the pattern of its `isIPv6`. */
const BARE_IPV6 = /^[^[]*:/;
/** Any web page can make a browser send this to a loopback port. A long path pushes the rest past the first read. */
const HTTP_REQUEST = /^(GET|HEAD|POST|OPTIONS) \/(\S{1024}|\S* HTTP\/1\.1\r\nhost: )/i;

/** A port of this machine that leads to a device. */
export interface LocalPort {
  /** Such as rfc2217://127.0.0.1:4000. */
  url: string;
  port: number;
  /** Stops listening, and drops its clients. */
  close(): void;
}

export interface ServeOptions extends Pick<ConsoleOptions, "port"> {
  /** Lets in whoever can reach the port, and allows an address beyond loopback. By default only this user gets in. */
  share?: boolean | undefined;
  /** Told why a client was refused or dropped, and of what a client cannot be told, such as lost bytes. */
  onNotice?: ((message: string) => void) | undefined;
}

export interface ForwardOptions extends Pick<ServeOptions, "onNotice" | "share"> {
  /** The default is 127.0.0.1. */
  host?: string | undefined;
  /** The default is any that is free. */
  port?: number | undefined;
  /** One of the reserved device's services, instead of the port of a running action. */
  service?: string | undefined;
}

async function listenLocally(
  { scheme, host, port, flag }: { scheme: string; host: string; port: number; flag: string },
  accept: (tcp: Socket) => Promise<void> | void,
  { onNotice, share }: ServeOptions,
): Promise<LocalPort> {
  const clients = new Set<Socket>();
  let lastRefusal: string | undefined;
  async function admit(tcp: Socket): Promise<void> {
    try {
      if (!share) await requireSameUser(tcp);
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      // A client that keeps trying must not flood the holder's terminal.
      if (error.message !== lastRefusal && !tcp.destroyed) (onNotice ?? process.emitWarning)(error.message);
      lastRefusal = error.message;
      tcp.destroy();
    }
    if (tcp.destroyed) return;
    lastRefusal = undefined;
    await accept(tcp);
  }
  // Nothing is read from a client, or sent to it, before it has been admitted.
  const server = createServer({ noDelay: true, allowHalfOpen: true, pauseOnConnect: true }, (tcp) => {
    clients.add(tcp);
    tcp.on("error", () => tcp.destroy()).on("close", () => clients.delete(tcp));
    admit(tcp).catch((error: unknown) => {
      if (!tcp.destroyed) onNotice?.(messageOf(error));
      tcp.destroy();
    });
  });
  const bound = await listen(server, await addressToBind(host, share), port, flag);
  return {
    url: `${scheme}://${BARE_IPV6.test(host) ? `[${host}]` : host}:${bound}`,
    port: bound,
    close() {
      server.close();
      for (const tcp of clients) tcp.destroy();
    },
  };
}

/** Reads `rfc2217://HOST:PORT` or `socket://HOST:PORT`. Without a host it is loopback, and without a port any. */
export function parseServeUrl(url: string): { scheme: string; host: string; port: number } {
  const [, scheme, host, port = "0"] =
    /^(rfc2217|socket):\/\/(\[[\da-f:.]+\]|[\w.-]*)(?::(\d{1,5}))?\/?$/i.exec(url) ?? [];
  if (scheme && Number(port) <= 65_535)
    return { scheme: scheme.toLowerCase(), host: host || LOOPBACK, port: Number(port) };
  throw new Problem(`Cannot serve at ${url}. Give a URL such as rfc2217://127.0.0.1:4000 or socket://127.0.0.1:4000.`);
}

/** Gives each client a console of its own. Like a port that has just been opened, it starts with what comes next. */
export function serveConsole(
  open: (options: ConsoleOptions) => SerialConsole,
  url: string,
  { port, onNotice, share }: ServeOptions,
): Promise<LocalPort> {
  const address = { ...parseServeUrl(url), flag: "--serve" };
  function accept(tcp: Socket): void {
    // A client such as pyserial gives up unless it is answered at once, so it is served while the console opens.
    const serial = open({
      port,
      replay: false,
      onNotice: ({ type, message }) => {
        if (type !== "gap" && type !== "input_lost" && type !== "opening") return;
        onNotice?.(message);
        // The client has no way to be told, and must not mistake the later output for a continuation.
        if (type === "gap") tcp.destroy();
      },
    });
    tcp.once("data", (first: Buffer) => {
      if (HTTP_REQUEST.test(first.toString("latin1")))
        serial.destroy(new Problem("A client that speaks HTTP was dropped."));
    });
    const comPort = address.scheme === "rfc2217" ? new ComPort(tcp, serial, (fault) => onNotice?.(fault)) : undefined;
    if (!comPort) tcp.pipe(serial, { end: false }).pipe(tcp);
    const onClientGone = (): void => {
      if (serial.writableEnded) return;
      comPort?.finish();
      serial.unpipe().resume();
      serial.end(() => serial.destroy());
    };
    tcp.on("end", onClientGone).on("close", onClientGone).resume();
    serial.on("error", (error) => onNotice?.(error.message)).on("close", () => tcp.destroySoon());
  }
  return listenLocally(address, accept, { onNotice, share });
}

/** Carries each connection to the port that the task's action declared, or to a service of the reservation's device. */
export function forwardPort(
  controller: ControllerApi,
  taskId: string,
  { host = LOOPBACK, port = 0, onNotice, share, service }: ForwardOptions,
): Promise<LocalPort> {
  const request: StreamRequest = service === undefined ? { type: "forward" } : { type: "service", name: service };
  function accept(tcp: Socket): Promise<void> {
    const clientGone = new AbortController();
    tcp.once("close", () => clientGone.abort());
    const onReady = (socket: WebSocket): void => pipeToTcp(socket, tcp, (reason) => onNotice?.(reason.message));
    return ifSlow(openStream(controller, taskId, request, onReady, clientGone.signal), () =>
      onNotice?.("Waiting for the forwarded port to open, through the server to its host."),
    );
  }
  return listenLocally({ scheme: "tcp", host, port, flag: "--port" }, accept, { onNotice, share });
}
