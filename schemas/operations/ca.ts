import type { ControllerOperations } from "./define.ts";

export const caOperations = {} as const satisfies ControllerOperations;
