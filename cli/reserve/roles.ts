import type { Controller, ReservationTerms } from "../../client/index.ts";
import { roleName } from "../../schemas/entities/reservation.ts";
import { describeFaults } from "../../schemas/fields.ts";
import { limits } from "../../schemas/limits.ts";
import { UsageProblem } from "../exit-codes.ts";
import { resolveTarget } from "./reservations.ts";

/** Each role's target, from the values of `--as`. */
export function parseRoles(values: string[]): Map<string, string> {
  if (values.length > limits.roles) throw new UsageProblem(`A reservation can have at most ${limits.roles} roles.`);
  const roles = new Map<string, string>();
  for (const value of values) {
    const [, name = "", target] = /^([^:]*):(.*\S.*)$/s.exec(value) ?? [];
    if (!target) throw new UsageProblem(`--as ${value} lacks a role or a target. Write it as in --as tx:board=nrf.`);
    const { error } = roleName.safeParse(name);
    if (error) throw new UsageProblem(`The role "${name}" ${describeFaults(error)}.`);
    if (roles.has(name)) throw new UsageProblem(`The role ${name} is given twice. Give each device a role of its own.`);
    roles.set(name, target);
  }
  return roles;
}

export async function resolveRoles(
  controller: Controller,
  roles: Map<string, string>,
): Promise<ReservationTerms["roles"]> {
  const resolved = [...roles].map(async ([name, target]) => [name, await resolveTarget(controller, target)] as const);
  return Object.fromEntries(await Promise.all(resolved));
}
