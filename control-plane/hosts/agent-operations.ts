import { type DeviceStore, deviceView } from "../model/device.ts";
import { healthChange } from "../model/device-changes.ts";
import { viewPage } from "../model/search.ts";
import type { Handlers } from "../requests/routes.ts";
import type { HostActor } from "./actor.ts";

/** What a connected host can ask about itself and its devices. */
export function agentOperations(devices: DeviceStore) {
  return {
    heartbeat: (request, actor) => actor.heartbeat(request),
    describe: (request, actor) => actor.describe(request).then(() => ({})),
    rotate: ({ secret }, actor) => actor.rotate(secret).then(() => ({})),
    "devices/enroll": async (request, actor) => ({ device_id: (await actor.devices.enroll(request))._id }),
    "devices/health": async ({ device_id, healthy, message }, actor) => {
      const known = actor.devices.get(device_id);
      const { state } = await devices.update(device_id, (device) => healthChange(device, healthy, message), known);
      return { state: state.admission };
    },
    "devices/list": async (request, actor) =>
      viewPage(await devices.page([{ host_id: actor.host._id }], request), deviceView),
  } satisfies Partial<Handlers<"host", HostActor>>;
}
