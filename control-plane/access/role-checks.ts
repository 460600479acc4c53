import type { Document } from "mongodb";
import { type Role, roleCovers } from "../../schemas/entities/access.ts";
import { MusterError } from "../../schemas/errors.ts";
import { controllerOperations } from "../../schemas/operations/controller.ts";
import type { ControllerOperation, ControllerOperations } from "../../schemas/operations/define.ts";
import type { Operator } from "../model/operator.ts";
import { type Handlers, type Routes, routesFor } from "../requests/routes.ts";
import { type Audit, onlyTargets } from "./audit.ts";

export function requireRole({ role, keyId }: Operator, needed: Role, what: string): void {
  if (roleCovers(role, needed)) return;
  throw new MusterError("forbidden", `${what} needs the role ${needed}, and key ${keyId} is a ${role}. Ask an admin.`);
}

/** The controllers' routes for every transport, each with the role check and auditing that its definition asks for. */
export function guardedRoutes(handlers: Handlers<"controller", Operator>, audit: Audit): Routes<Operator> {
  const routes = routesFor("controller", handlers);
  for (const [name, route] of routes) {
    const { role, audited } = (controllerOperations as ControllerOperations)[name] as ControllerOperation;
    const { handle } = route;
    route.handle = (request, operator) => {
      const act = (): unknown => {
        requireRole(operator, role, name);
        return handle(request, operator);
      };
      if (!audited) return act();
      // A forbidden attempt is audited too, but without its details, with which any key could fill the disk.
      const fields = request as Document;
      return audit.record(name, roleCovers(operator.role, role) ? fields : onlyTargets(fields), operator, act);
    };
  }
  return routes;
}
