import { X509Certificate } from "node:crypto";
import { once } from "node:events";
import {
  type ConnectionOptions,
  connect,
  createSecureContext,
  type DetailedPeerCertificate,
  type SecureContext,
  type TLSSocket,
} from "node:tls";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import { portOf } from "../../schemas/protocol/http.ts";
import { SERVER_NAME, TLS_CURVES } from "../../schemas/protocol/tls.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";

/** Something answered at the server's address, but it is not the server that was pinned. No secret was sent. */
export class WrongServer extends Problem {
  override name = "WrongServer";
}

async function handshake(url: string, options: ConnectionOptions, signal: AbortSignal): Promise<TLSSocket> {
  const socket = connect({
    host: new URL(url).hostname.replace(/^\[|\]$/g, ""),
    port: portOf(url),
    servername: SERVER_NAME,
    ecdhCurve: TLS_CURVES,
    ...options,
  });
  socket.setNoDelay(true);
  try {
    await once(socket, "secureConnect", { signal });
    return socket;
  } catch (error) {
    socket.on("error", ignoring(isLibraryError)).destroy();
    if (socket.authorizationError) {
      throw new WrongServer(
        `The server at ${url} has no valid certificate from the trusted CA (${messageOf(error)}). ` +
          "Check the address and this machine's clock. If the server's data folder was replaced, its CA is new.",
      );
    }
    const cause = signal.aborted ? "no answer in time" : ((error as NodeJS.ErrnoException).code ?? messageOf(error));
    throw new MusterError("unavailable", `Cannot reach ${url} (${cause}). Check that the server is running.`);
  }
}

/** Building a context costs more than a handshake, and one process rarely trusts more than one CA. */
let trusted: { ca: string; secureContext: SecureContext } | undefined;

/** A TLS connection that trusts this CA alone. Nothing has been sent on it yet. */
export function connectPinned(url: string, ca: string, signal: AbortSignal): Promise<TLSSocket> {
  if (trusted?.ca !== ca) trusted = { ca, secureContext: createSecureContext({ ca, ecdhCurve: TLS_CURVES }) };
  return handshake(url, { secureContext: trusted.secureContext }, signal);
}

/**
 * Finds the CA with this fingerprint in the server's chain, and returns it as PEM. The probe verifies nothing and
 * sends nothing; the server proves itself when the CA is used with `connectPinned`.
 */
export async function fetchPinnedCa(url: string, fingerprint: string, signal: AbortSignal): Promise<string> {
  const socket = await handshake(url, { rejectUnauthorized: false }, signal);
  let certificate: DetailedPeerCertificate | undefined = socket.getPeerCertificate(true);
  socket.destroy();
  for (let depth = 0; certificate?.raw && depth < 8; depth++, certificate = certificate.issuerCertificate) {
    if (certificate.fingerprint256.replaceAll(":", "").toLowerCase() === fingerprint) {
      return new X509Certificate(certificate.raw).toString();
    }
  }
  throw new WrongServer(
    `The server at ${url} is not the one that issued this join string: its CA has another fingerprint. ` +
      "Nothing was sent. Get a new join string from `muster token create`.",
  );
}
