import type { Signature } from "../../schemas/entities/signature.ts";
import { type Inputs, type ParamValue, readInputs } from "../../schemas/inputs.ts";
import { Failure } from "./verdict.ts";

export type Params = Map<string, ParamValue>;

/** The task's parameters, typed and with their defaults. The server has checked only what this host published. */
export function checkInputs(task: Inputs, signature: Signature): Params {
  const { values, faults } = readInputs(task, signature);
  if (faults[0]) throw new Failure("rejected", faults[0].message);
  return values;
}
