import { z } from "zod";
import { host } from "../entities/fleet.ts";
import { release } from "../entities/upgrade.ts";
import { id } from "../fields.ts";
import type { ControllerOperations } from "./define.ts";

const oneHost = z.object({ host_id: id });

export const upgradeOperations = {
  "server/release": {
    summary: "Describe the build that the server runs, and hands out to hosts.",
    role: "viewer",
    request: z.object({}),
    result: release.extend({ installer_sha256: z.string().describe("The digest that an install line holds.") }),
  },
  "hosts/upgrade": {
    summary:
      "Ask an online host whose config allows it to take the server's version, once its work has ended. Its `upgrade` shows the result.",
    role: "admin",
    audited: true,
    request: oneHost.extend({
      version: release.shape.version.optional().describe("Refuse if the server runs another."),
    }),
    result: host,
  },
  "hosts/cancel-upgrade": {
    summary: "Withdraw a host's upgrade, or forget that it failed. One whose new agent has started goes on.",
    role: "admin",
    audited: true,
    request: oneHost,
    result: host,
  },
  "hosts/work": {
    summary: "Count the tasks and reservations that hold a host's devices, or still wait for its uploads.",
    role: "admin",
    request: oneHost,
    result: z.object({ unfinished: z.int() }),
  },
} as const satisfies ControllerOperations;
