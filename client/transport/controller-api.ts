import type { Profile } from "../../schemas/entities/profile.ts";
import type { OperationName, RequestOf, ResultOf } from "../../schemas/operations/index.ts";
import type { RetryOptions } from "./retry.ts";

export type ControllerOperation = OperationName<"controller">;
export type Request<N extends ControllerOperation> = RequestOf<"controller", N>;
export type Result<N extends ControllerOperation> = ResultOf<"controller", N>;

/** The part of `Controller` that tasks, files and consoles are built on. */
export interface ControllerApi {
  readonly profile: Profile;
  readonly url: string;
  /** Whether this client reaches the servers at the addresses that they advertise. */
  readonly direct: boolean;
  readonly closing: AbortSignal;
  request<N extends ControllerOperation>(operation: N, fields: Request<N>, options?: RetryOptions): Promise<Result<N>>;
}
