import type { ErrorCode } from "./errors.ts";

export type RequestId = string | number;

export interface WireError {
  code: ErrorCode;
  message: string;
  retry_after_ms?: number;
  /** This server is not serving, and the request had no effect. With a null `request_id`: nor had any unanswered one. */
  try_elsewhere?: true;
}

/** `request_id` is null in the answer to a failed request that had none. */
export type Reply =
  { request_id: RequestId; ok: true; result: unknown } | { request_id: RequestId | null; ok: false; error: WireError };
