/**
 * Every server certificate carries this name, and Muster's own clients check for it, whatever name they dial. The CA
 * signs nothing but Muster servers, so they work through any address, tunnel or port forward that reaches one.
 */
export const SERVER_NAME = "server.muster.internal";

/** Named on both ends: with OpenSSL's default list a handshake costs the server over three times the CPU. */
export const TLS_CURVES = "X25519:prime256v1";

/**
 * The ALPN name by which Muster's own clients ask for HTTP, with the certificate from the fleet's CA. Both ports serve
 * it, so a client needs only the one address that it was given.
 */
export const FLEET_HTTP = "muster-http";

/** The ALPN name by which a client says which CA it trusts. A server never selects it, but shows that CA's certificate. */
export function caProtocol(fingerprint: string): string {
  return `muster-ca-${fingerprint.slice(0, 16)}`;
}
