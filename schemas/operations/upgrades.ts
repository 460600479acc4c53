import type { ControllerOperations } from "./define.ts";

export const upgradeOperations = {} as const satisfies ControllerOperations;
