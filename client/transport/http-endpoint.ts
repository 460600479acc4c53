import type { TLSSocket } from "node:tls";
import { type Credential, httpAuthority } from "../../schemas/protocol/http.ts";
import { connectPinned } from "./pinning.ts";

/** How to reach the HTTP API of the server that a client is connected to. */
export interface HttpEndpoint {
  /** For the `Host` header. */
  authority: string;
  credential: Credential;
  /** Aborts on failover to another server. Requests should then fail, as if their connection were lost. */
  abandoned?: AbortSignal;
  /** Opens a TLS connection on which the server has been verified. */
  connect(signal: AbortSignal): Promise<TLSSocket>;
}

export function httpEndpointOf(
  { url, abandoned }: { url: string; abandoned?: AbortSignal },
  httpPort: number,
  ca: string,
  credential: Credential,
): HttpEndpoint {
  const authority = httpAuthority(url, httpPort);
  return { authority, credential, abandoned, connect: (signal) => connectPinned(`https://${authority}`, ca, signal) };
}
