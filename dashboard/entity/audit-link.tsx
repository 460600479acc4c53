import type { VNode } from "preact";
import { href } from "../data/router.ts";
import { hasRole } from "../data/session.ts";

/** Leads an admin to what keys have done to a host, device or task. */
export function AuditLink({ id }: { id: string }): VNode | null {
  return hasRole("admin") ? <a href={href("audit", { target: id })}>Its audit log</a> : null;
}
