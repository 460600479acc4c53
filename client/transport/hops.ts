import { MusterError, messageOf } from "../../schemas/errors.ts";

/** The steps on the way to a server, in order. */
export type Hop = "DNS" | "proxy" | "proxy login" | "TCP" | "TLS" | "ingress" | "server";

/** A connection that could not be made, and the step at which it failed. */
export class HopFailed extends MusterError {
  readonly hop: Hop;

  constructor(hop: Hop, url: string, cause: string, advice: string) {
    super("unavailable", `Cannot reach ${url} (${hop}: ${cause}). ${advice}`);
    this.hop = hop;
  }
}

export function causeOf(error: unknown, signal: AbortSignal): string {
  return signal.aborted ? "no answer in time" : ((error as NodeJS.ErrnoException).code ?? messageOf(error));
}
