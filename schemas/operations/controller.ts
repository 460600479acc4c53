import { z } from "zod";
import { device, deviceState, host, hostState, serverAddress, token } from "../entities/fleet.ts";
import { id, labelKey, labels, name, printable, time } from "../fields.ts";
import { limits } from "../limits.ts";
import { accessOperations } from "./access.ts";
import { caOperations } from "./ca.ts";
import type { ControllerOperations } from "./define.ts";
import { monitoringOperations } from "./monitoring.ts";
import { namedPage, page, pageRequest, searchRequest, withHistory } from "./paging.ts";
import { controllerReservationOperations } from "./reservations.ts";
import { controllerTaskOperations } from "./tasks.ts";
import { upgradeOperations } from "./upgrades.ts";

const DAY_SECONDS = 86_400;

export const configuredToken = z
  .string()
  .regex(/^[\x21-\x7e]{16,256}$/, "a token must be 16 to 256 ASCII characters without spaces");

const ttlSeconds = z
  .int()
  .min(1)
  .max(3660 * DAY_SECONDS)
  .default(DAY_SECONDS);
const tokenTerms = z.object({
  ttl_seconds: ttlSeconds,
  labels: labels.optional().describe("Set on the host, which cannot override them."),
});
const issuedToken = z.object({ token_id: id, token: z.string(), join: z.string(), expires_at: time });

const search = searchRequest.extend({
  selector: z.string().max(limits.selectorLength).optional(),
  host_id: id.optional(),
  online: z.boolean().optional(),
  order: z.enum(["id", "name"]).default("id").describe("By name, devices are in the order of their hosts."),
  history: withHistory,
});
const counts = {
  matches: z.int().optional().describe(`By name: how many all pages hold, unless that is over ${limits.pageItems}.`),
  total: z.int().optional().describe("By name: how many the key can see in all."),
};
const reference = z.object({ reference: name.describe("An id, the start of one, or a name.") });
const labelChange = {
  set: labels.optional(),
  remove: z.array(labelKey).max(limits.labels).optional().describe("Keys of labels that an operator set."),
};
const oneHost = z.object({ host_id: id });
const oneDevice = z.object({ device_id: id });

/** An admin's change to one entity. It is audited, and answered with the entity as it then is. */
function adminChange<Request extends z.ZodObject, Result extends z.ZodObject>(
  summary: string,
  request: Request,
  result: Result,
): { summary: string; role: "admin"; audited: true; request: Request; result: Result } {
  return { summary, role: "admin", audited: true, request, result };
}

export const controllerOperations = {
  "server/info": {
    summary: "Describe the server, with a join string that carries no token.",
    role: "viewer",
    request: z.object({}),
    result: z.object({
      urls: z.array(z.string()),
      join: z.string(),
      ca: z.object({ fingerprint: z.string(), rotating: z.boolean() }).describe("The newest CA. See `ca/report`."),
      registration: z.string(),
      http_port: z.int(),
      servers: z.array(serverAddress),
      time,
    }),
  },
  "tokens/create": {
    summary: "Make a one-time token. This reply is the only place where it is shown.",
    role: "admin",
    audited: true,
    request: tokenTerms.extend({
      recovers: id.optional().describe("Give the machine that spends it this host's id and devices."),
    }),
    result: issuedToken,
    unrepeatable: () => true,
  },
  "tokens/create-many": {
    summary: "Make several tokens on the same terms.",
    role: "admin",
    audited: true,
    request: tokenTerms.extend({ count: z.int().min(1).max(limits.tokensPerRequest) }),
    result: z.object({ items: z.array(issuedToken) }),
    unrepeatable: () => true,
  },
  "tokens/import": {
    summary: "Accept tokens that were made elsewhere. One that is already known keeps its terms and its state.",
    role: "admin",
    audited: true,
    request: z.object({
      ttl_seconds: ttlSeconds,
      tokens: z.array(z.object({ token: configuredToken, labels: labels.optional() })).max(limits.tokensPerRequest),
    }),
    result: z.object({ added: z.int(), known: z.int() }),
  },
  "tokens/list": {
    summary: "List tokens, without their secrets.",
    role: "admin",
    request: pageRequest,
    result: page(token),
  },
  "tokens/resolve": {
    summary: "Find the one token that a prefix means.",
    role: "admin",
    request: reference,
    result: token,
  },
  "tokens/cancel": adminChange("Cancel an unused token.", z.object({ token_id: id }), token),
  "hosts/list": {
    summary: "List hosts.",
    role: "viewer",
    request: search.extend({ state: hostState.optional(), trouble: z.enum(["conflict", "problem"]).optional() }),
    result: namedPage(host).extend(counts),
  },
  "hosts/get": { summary: "Read a host.", role: "viewer", request: oneHost, result: host },
  "hosts/resolve": {
    summary: "Find the one host that a name or prefix means. A host that was never approved has no usable name.",
    role: "viewer",
    request: reference,
    result: host,
  },
  "hosts/label": adminChange(
    "Set or remove an operator's labels on a host. Its devices inherit them.",
    oneHost.extend(labelChange),
    host,
  ),
  "hosts/approve": adminChange("Admit a pending host.", oneHost, host),
  "hosts/drain": adminChange("Give a host no new work. Running tasks finish.", oneHost, host),
  "hosts/resume": adminChange("Give a draining host work again.", oneHost, host),
  "hosts/revoke": adminChange("Revoke a host permanently. Its records are kept.", oneHost, host),
  "hosts/rotate": adminChange("Ask a host to replace its secret, now or when it next connects.", oneHost, host),
  "devices/list": {
    summary: "List devices.",
    role: "viewer",
    request: search.extend({
      state: deviceState.optional(),
      trouble: z.enum(["fault"]).optional(),
      held: z.boolean().optional().describe("Whether a reservation or a task holds it."),
      holder: id.optional().describe("Devices that this key's reservations and tasks hold."),
      details: z
        .boolean()
        .default(true)
        .describe(
          "False leaves out each item's driver metadata, and leaves its `actions`, `recovery_actions`, `services` and `removable_labels` empty.",
        ),
    }),
    result: namedPage(device).extend(counts),
  },
  "devices/get": { summary: "Read a device.", role: "viewer", request: oneDevice, result: device },
  "devices/resolve": {
    summary: "Find the one device that a name, a `host/name` pair or a prefix means.",
    role: "viewer",
    request: z.object({ reference: z.string().min(1).max(512) }),
    result: device,
  },
  "devices/label": adminChange(
    "Set or remove an operator's labels on a device. They outlast re-enrollment.",
    oneDevice.extend(labelChange),
    device,
  ),
  "devices/quarantine": {
    ...adminChange(
      "Give a device no work but recovery actions, until an admin releases it. A runner must hold the device, and give a reason.",
      oneDevice.extend({ reason: printable(1, 512).optional() }),
      device,
    ),
    role: "runner",
  },
  "devices/release": adminChange("End a device's quarantine.", oneDevice, device),
  "devices/retire": adminChange("Take a device out of the fleet. Its records are kept.", oneDevice, device),
  "devices/restore": adminChange("Bring a retired device back.", oneDevice, device),
  "devices/replace": adminChange(
    "Retire a device in favour of a new one, which gets its operators' labels and any quarantine, and is returned.",
    oneDevice.extend({ new_device_id: id }),
    device,
  ),
  ...controllerTaskOperations,
  ...controllerReservationOperations,
  ...accessOperations,
  ...caOperations,
  ...monitoringOperations,
  ...upgradeOperations,
} as const satisfies ControllerOperations;
