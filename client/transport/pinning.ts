import { X509Certificate } from "node:crypto";
import { once } from "node:events";
import { isIP, type Socket } from "node:net";
import {
  type ConnectionOptions,
  connect,
  createSecureContext,
  type DetailedPeerCertificate,
  type SecureContext,
  type TLSSocket,
} from "node:tls";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { bareHostname, isIngress } from "../../schemas/protocol/http.ts";
import { caProtocol, FLEET_HTTP, SERVER_NAME, TLS_CURVES } from "../../schemas/protocol/tls.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";
import { causeOf, HopFailed } from "./hops.ts";
import { faultInCertificate } from "./pinned-ca.ts";
import { HOW_TO_TRUST, systemTrust } from "./system-trust.ts";
import { connectTcp } from "./tcp.ts";

const IF_TLS_IS_ENDED = "If a proxy on the way ends TLS, the token or key must be made with --ingress.";

/** Something answered at the server's address, but its certificate is not the one expected. No secret was sent. */
export class WrongServer extends Problem {
  override name = "WrongServer";
}

/** An address, and how to recognise the server there. */
export interface Route {
  url: string;
  /** The only CA to trust, as PEM. An `https:` URL needs none: it leads to an ingress that the system trusts. */
  ca: string | undefined;
}

/** Parsing is slow, and one process rarely trusts more than one CA. */
let lastParsed: { pem: string; certificate: X509Certificate | undefined } | undefined;

/** A profile that was made from ca.pem during a rotation has the old CA second, and must not go on trusting it. */
function firstCertificate(pem: string): X509Certificate | undefined {
  if (lastParsed?.pem !== pem)
    lastParsed = { pem, certificate: tryIgnoring(isLibraryError, () => new X509Certificate(pem)) };
  return lastParsed.certificate;
}

/** Of the first certificate in the text, if it has one. */
export function fingerprintOf(pem: string): string | undefined {
  return firstCertificate(pem)?.fingerprint256.replaceAll(":", "").toLowerCase();
}

const socketsBeneath = new WeakMap<TLSSocket, Socket>();

/** Unlike the socket's own count, this includes the part of a TLS record that has arrived so far. */
export function bytesReceived(socket: TLSSocket): number {
  return (socketsBeneath.get(socket) ?? socket).bytesRead;
}

function untrusted(url: string, cause: string): WrongServer {
  return new WrongServer(
    isIngress(url)
      ? `The ingress at ${url} has no certificate that this system trusts (${cause}). ${HOW_TO_TRUST}`
      : `The server at ${url} has no valid certificate from the trusted CA (${cause}). ` +
          "Check the address and this machine's clock. If the server's data folder was replaced, or the CA retired, its CA is new. " +
          IF_TLS_IS_ENDED,
  );
}

function alpnFor(url: string, protocol: "mqtt" | "http", fingerprint?: string): string[] {
  if (isIngress(url)) return ["http/1.1"];
  const first = protocol === "http" || url.startsWith("wss:") ? FLEET_HTTP : "mqtt";
  // With the second name, a proxy that ends TLS shows its certificate, and so can be named as the fault.
  return [first, "http/1.1", ...(fingerprint ? [caProtocol(fingerprint)] : [])];
}

async function handshake(url: string, options: ConnectionOptions, signal: AbortSignal): Promise<TLSSocket> {
  const host = bareHostname(url);
  const tcp = await connectTcp(url, signal);
  // Routers go by SNI, in which an IP address is not allowed.
  const servername = !isIP(host) ? host : isIngress(url) ? undefined : SERVER_NAME;
  const socket = connect({ socket: tcp, host, servername, ...options });
  socketsBeneath.set(socket, tcp);
  try {
    await once(socket, "secureConnect", { signal });
    return socket;
  } catch (error) {
    socket.on("error", ignoring(isLibraryError)).destroy();
    if (options.rejectUnauthorized && socket.authorizationError) throw untrusted(url, messageOf(error));
    const advice = `Check that the server is running, and that any router on the way passes ${host} on to it.`;
    throw new HopFailed("TLS", url, causeOf(error, signal), advice);
  }
}

/** Building a context costs more than a handshake. */
let trustingNone: SecureContext | undefined;

/** The caller must verify the certificate, or send nothing. The handshake only proves that the server has its key. */
function handshakeUnverified(url: string, ALPNProtocols: string[], signal: AbortSignal): Promise<TLSSocket> {
  trustingNone ??= createSecureContext({ ca: [], ecdhCurve: TLS_CURVES });
  return handshake(url, { secureContext: trustingNone, rejectUnauthorized: false, ALPNProtocols }, signal);
}

/** A TLS connection on which the server has been verified. Nothing has been sent on it yet. */
export async function connectVerified(
  { url, ca }: Route,
  protocol: "mqtt" | "http",
  signal: AbortSignal,
): Promise<TLSSocket> {
  if (isIngress(url)) {
    const options = { secureContext: systemTrust("TLS", url), ALPNProtocols: alpnFor(url, protocol) };
    // Spelt out, so that NODE_TLS_REJECT_UNAUTHORIZED cannot turn verification off.
    return handshake(url, { ...options, rejectUnauthorized: true }, signal);
  }
  if (!ca) throw new Error(`No CA is pinned for ${url}.`);
  const trusted = firstCertificate(ca);
  if (!trusted) throw untrusted(url, "the CA's own certificate is damaged");
  const socket = await handshakeUnverified(url, alpnFor(url, protocol, fingerprintOf(ca)), signal);
  const fault = faultInCertificate(socket.getPeerX509Certificate(), trusted);
  if (!fault) return socket;
  socket.on("error", ignoring(isLibraryError)).destroy();
  throw untrusted(url, fault);
}

/**
 * Finds the CA with this fingerprint in the server's chain, and returns it as PEM. The probe verifies nothing and
 * sends nothing; the server proves itself when the CA is used with `connectVerified`.
 */
export async function fetchPinnedCa(url: string, fingerprint: string, signal: AbortSignal): Promise<string> {
  const socket = await handshakeUnverified(url, alpnFor(url, "mqtt", fingerprint), signal);
  let certificate: DetailedPeerCertificate | undefined = socket.getPeerCertificate(true);
  socket.destroy();
  for (let depth = 0; certificate?.raw && depth < 8; depth++, certificate = certificate.issuerCertificate) {
    if (certificate.fingerprint256.replaceAll(":", "").toLowerCase() === fingerprint) {
      return new X509Certificate(certificate.raw).toString();
    }
  }
  throw new WrongServer(
    `The server at ${url} is not the one that issued this join string: its CA has another fingerprint. ` +
      `Nothing was sent. Get a new join string from \`muster token create\`. ${IF_TLS_IS_ENDED}`,
  );
}
