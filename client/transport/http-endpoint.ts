import type { TLSSocket } from "node:tls";
import { authorityOf, type Credential, isIngress } from "../../schemas/protocol/http.ts";
import { connectVerified } from "./pinning.ts";

/** How to reach the HTTP API of the server that a client is connected to. */
export interface HttpEndpoint {
  /** For the `Host` header. */
  authority: string;
  credential: Credential;
  /** Whether TLS ends at an ingress, which may limit the size of a request. */
  throughIngress: boolean;
  /** Aborts when the client gives its connection up for another. Requests should then fail, as if their connection were lost. */
  abandoned?: AbortSignal;
  /** Opens a TLS connection on which the server has been verified. */
  connect(signal: AbortSignal): Promise<TLSSocket>;
}

/** Whichever port a connection's URL leads to also serves HTTP. */
export function httpEndpointOf(
  { url, abandoned }: { url: string; abandoned?: AbortSignal },
  ca: string | undefined,
  credential: Credential,
): HttpEndpoint {
  const connect = (signal: AbortSignal): Promise<TLSSocket> => connectVerified({ url, ca }, "http", signal);
  return { authority: authorityOf(url), credential, throughIngress: isIngress(url), abandoned, connect };
}
