import { type ErrorCode, MusterError, NotServing } from "../errors.ts";

export type RequestId = string | number;

export interface WireError {
  code: ErrorCode;
  message: string;
  retry_after_ms?: number;
  /** This server is not serving, and the request had no effect. With a null `request_id`: nor had any unanswered one. */
  try_elsewhere?: true;
  /** How a host is told of the code `internal`: beside `unavailable`, which every agent knows. */
  internal?: true;
}

export function fromWire({ code, message, retry_after_ms, try_elsewhere, internal }: WireError): MusterError {
  if (try_elsewhere) return new NotServing(message, retry_after_ms);
  return new MusterError(internal ? "internal" : code, message, retry_after_ms);
}

/** `request_id` is null in the answer to a failed request that had none. */
export type Reply =
  { request_id: RequestId; ok: true; result: unknown } | { request_id: RequestId | null; ok: false; error: WireError };
