import type { z } from "zod";
import type { Scope } from "../protocol/topics.ts";
import { controllerOperations } from "./controller.ts";
import type { Operation } from "./define.ts";
import { hostOperations } from "./host.ts";
import { joinOperations } from "./join.ts";

export const operations = { join: joinOperations, host: hostOperations, controller: controllerOperations } as const;

export type OperationName<S extends Scope> = keyof (typeof operations)[S] & string;

type Definition<S extends Scope, N extends OperationName<S>> = Extract<(typeof operations)[S][N], Operation>;

/** A request as a caller writes it. */
export type RequestOf<S extends Scope, N extends OperationName<S>> = z.input<Definition<S, N>["request"]>;
/** A request as its handler gets it, with defaults filled in. */
export type ValidRequest<S extends Scope, N extends OperationName<S>> = z.output<Definition<S, N>["request"]>;
export type ResultOf<S extends Scope, N extends OperationName<S>> = z.output<Definition<S, N>["result"]>;
