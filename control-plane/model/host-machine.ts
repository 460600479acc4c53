import { not, setup, stateIn } from "xstate";
import type { HostState } from "../../schemas/entities/fleet.ts";
import { Lifecycle } from "./lifecycle.ts";

export type HostEventType =
  "approve" | "drain" | "resume" | "revoke" | "connect" | "heartbeat" | "disconnect" | "silence";
export type HostStateValue = { admission: HostState; presence: "online" | "offline" };

/** Two parallel regions: whether a host is admitted, and whether it is online. */
export const hostMachine = setup({
  types: { events: {} as { type: HostEventType } },
  guards: { notRevoked: not(stateIn({ admission: "revoked" })) },
}).createMachine({
  id: "host",
  type: "parallel",
  states: {
    admission: {
      initial: "pending",
      states: {
        pending: { on: { approve: "active", revoke: "revoked" } },
        active: { on: { drain: "draining", revoke: "revoked" } },
        draining: { on: { resume: "active", revoke: "revoked" } },
        revoked: { type: "final" },
      },
    },
    presence: {
      initial: "offline",
      states: {
        offline: {
          on: {
            connect: { target: "online", guard: "notRevoked" },
            heartbeat: { target: "online", guard: "notRevoked" },
          },
        },
        online: { on: { disconnect: "offline", silence: "offline", revoke: "offline" } },
      },
    },
  },
});

export const hostLifecycle = new Lifecycle<typeof hostMachine, HostStateValue>(hostMachine);
