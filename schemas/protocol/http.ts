import type { ErrorCode } from "../errors.ts";

/** The status of an HTTP reply that carries each error. */
export const httpStatusOf = {
  invalid_request: 400,
  invalid_token: 401,
  credential_mismatch: 401,
  forbidden: 403,
  registration_closed: 403,
  revoked: 403,
  not_found: 404,
  conflict: 409,
  token_used: 409,
  lease_lost: 409,
  rejected: 422,
  rate_limited: 429,
  internal: 500,
  unavailable: 503,
} as const satisfies Record<ErrorCode, number>;

/** A key's or a host's id, and its secret. */
export interface Credential {
  id: string;
  secret: string;
}

/** The `Authorization` header: `Bearer ID.SECRET`. */
export function formatBearer({ id, secret }: Credential): string {
  return `Bearer ${id}.${encodeURIComponent(secret)}`;
}

export function parseBearer(header = ""): Credential | undefined {
  const [, id, secret] = /^Bearer +(\w{1,64})\.(\S{1,1200})$/i.exec(header) ?? [];
  try {
    return id && secret ? { id, secret: decodeURIComponent(secret) } : undefined;
  } catch (error) {
    if (error instanceof URIError) return undefined;
    throw error;
  }
}

/** Where a key puts an input. */
export function uploadPath(sha256: string): string {
  return `/v1/files/${sha256}`;
}

/** Where a task's inputs and outputs are read, and where its host puts an output. */
export function taskFilePath(taskId: string, sha256: string): string {
  return `/v1/tasks/${taskId}/files/${sha256}`;
}

/** Where a controller POSTs an operation's fields. */
export function operationPath(operation: string): string {
  return `/v1/${operation}`;
}

/** Where the dashboard POSTs `{ code }` from a login link, and gets its session. */
export const LOGIN_PATH = "/login";

export const METRICS_PATH = "/metrics";

/** MQTT over WebSocket, with the subprotocol `mqtt`. */
export const MQTT_PATH = "/mqtt";

/** `host:port`, with the port even if it is the default. */
export function authorityOf(url: string): string {
  return `${new URL(url).hostname}:${portOf(url)}`;
}

/** The name or address to connect to, without an IPv6 address's brackets. */
export function bareHostname(url: string): string {
  return new URL(url).hostname.replace(/^\[|\]$/g, "");
}

export function portOf(url: string): number {
  return Number(new URL(url).port || (url.startsWith("mqtts:") ? 8883 : 443));
}

export function webSocketUrl(authority: string): string {
  return `wss://${authority}${MQTT_PATH}`;
}

/** A WebSocket through an ingress that ends TLS. The scheme alone makes a client trust the system's CAs, not the pin. */
export function ingressUrl(authority: string): string {
  return `https://${authority}${MQTT_PATH}`;
}

export function isIngress(url: string): boolean {
  return url.startsWith("https:");
}

/** For a URL's `hostname`. */
export function isLoopback(hostname: string): boolean {
  return /^(localhost|127(\.\d+){3}|\[::1\])$/.test(hostname);
}
