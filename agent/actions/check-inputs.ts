import type { Assignment } from "../../schemas/entities/task.ts";
import type { Param, ParamValue } from "../config/params.ts";
import { Failure } from "./verdict.ts";

/** The parameters and files that an action takes. */
export interface Signature {
  params?: Record<string, Param> | null | undefined;
  files?: Record<string, { optional?: boolean | undefined } | null> | "any" | null | undefined;
}

export type Params = Map<string, ParamValue>;

function refuseUnknown(action: string, kind: string, given: object, known: object): void {
  const unknown = Object.keys(given).find((name) => !Object.hasOwn(known, name));
  if (unknown === undefined) return;
  const names = Object.keys(known).join(", ") || "none";
  throw new Failure(
    "rejected",
    `${action} has no ${kind} ${JSON.stringify(unknown.slice(0, 64))}. It takes: ${names}.`,
  );
}

/** The task's parameters, typed and with their defaults. A refusal never quotes a value, which may be a secret. */
export function checkInputs(task: Pick<Assignment, "action" | "params" | "files">, signature: Signature): Params {
  const { action } = task;
  refuseUnknown(action, "parameter", task.params, signature.params ?? {});
  if (signature.files !== "any") {
    refuseUnknown(action, "file", task.files, signature.files ?? {});
    for (const [name, file] of Object.entries(signature.files ?? {})) {
      if (file?.optional || Object.hasOwn(task.files, name)) continue;
      throw new Failure("rejected", `${action} needs the file ${name}. Give it with --file ${name}=PATH.`);
    }
  }
  const params: Params = new Map();
  for (const [name, param] of Object.entries(signature.params ?? {})) {
    const given = Object.hasOwn(task.params, name) ? (task.params[name] ?? undefined) : undefined;
    const value = given === undefined ? param.default : param.read(given);
    if (value !== undefined) params.set(name, value);
    else if (given !== undefined) throw new Failure("rejected", `The parameter ${name} must be ${param.expected}.`);
    else if (!param.optional)
      throw new Failure("rejected", `${action} needs the parameter ${name}: ${param.expected}.`);
  }
  return params;
}
