import type { Controller, Reservation, ReservationTerms } from "../../client/index.ts";
import { limits } from "../../schemas/limits.ts";
import { NOT_A_ROLE_NAME, ROLE_NAME } from "../../schemas/patterns.ts";
import { UsageProblem } from "../exit-codes.ts";
import { resolveTarget } from "./reservations.ts";

export interface RoleFlags {
  as?: string[];
  sameHost?: boolean;
  same?: string;
}

/** Each role's target, from the values of `--as`. */
function parseRoles(values: string[]): Map<string, string> {
  if (values.length > limits.roles) throw new UsageProblem(`A reservation can have at most ${limits.roles} roles.`);
  const roles = new Map<string, string>();
  for (const value of values) {
    const [, name = "", target] = /^([^:]*):(.*\S.*)$/s.exec(value) ?? [];
    if (!target) throw new UsageProblem(`--as ${value} lacks a role or a target. Write it as in --as tx:board=nrf.`);
    if (!ROLE_NAME.test(name)) throw new UsageProblem(`The role "${name}" ${NOT_A_ROLE_NAME}.`);
    if (roles.has(name)) throw new UsageProblem(`The role ${name} is given twice. Give each device a role of its own.`);
    roles.set(name, target);
  }
  return roles;
}

async function resolveRoles(controller: Controller, roles: Map<string, string>): Promise<ReservationTerms["roles"]> {
  const resolved = [...roles].map(async ([name, target]) => [name, await resolveTarget(controller, target)] as const);
  return Object.fromEntries(await Promise.all(resolved));
}

/** Each role's target, or undefined for a reservation of one device. */
export function rolesOf({ as, sameHost, same }: RoleFlags): Map<string, string> | undefined {
  if (!as && (sameHost || same !== undefined))
    throw new UsageProblem("--same-host and --same work only with --as. Add it, or leave them out.");
  return as && parseRoles(as);
}

/** The terms that say which devices to reserve: those of the flags' roles, or else the target. */
export async function deviceTerms(
  controller: Controller,
  target: string | undefined,
  flags: RoleFlags,
): Promise<Partial<ReservationTerms>> {
  const roles = rolesOf(flags);
  if (!roles) return resolveTarget(controller, target ?? "");
  return { roles: await resolveRoles(controller, roles), same_host: flags.sameHost, same: flags.same };
}

/** The reservation of each device, with its role if it has one. */
export function membersOf(reservation: Reservation): [role: string | undefined, member: Reservation][] {
  return reservation.info.members?.map(({ role }) => [role, reservation.role(role)]) ?? [[undefined, reservation]];
}
