import { type HttpEndpoint, httpEndpointOf } from "../../client/transport/http-endpoint.ts";
import type { IdentityStore } from "../identity/store.ts";
import type { ConnectedServer } from "./dialer.ts";

/** Calls `use` with the server's HTTP API, and once more if the host's secret was rotated while it ran. */
export function withHttpEndpoint<T>(
  { connection }: ConnectedServer,
  store: IdentityStore,
  use: (endpoint: HttpEndpoint) => Promise<T>,
): Promise<T> {
  const useSecret = (secret: string): Promise<T> => {
    const { host_id, server } = store.current;
    return use(httpEndpointOf(connection, server.ca, { id: host_id as string, secret }));
  };
  const { secret } = store.current;
  return useSecret(secret).catch((error: unknown) => {
    const newest = store.current.next_secret ?? store.current.secret;
    return newest === secret ? Promise.reject(error) : useSecret(newest);
  });
}
