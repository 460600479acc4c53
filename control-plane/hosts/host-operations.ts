import { type DeviceStore, deviceView } from "../devices/record.ts";
import type { Handlers } from "../requests/routes.ts";
import { viewPage } from "../search.ts";
import type { HostActor } from "./actor.ts";

/** What a connected host can ask about itself and its devices. */
export function hostOperations(
  devices: DeviceStore,
): Handlers<"host", HostActor, "heartbeat" | "rotate" | "devices/enroll" | "devices/list"> {
  return {
    heartbeat: (request, actor) => actor.heartbeat(request),
    rotate: ({ secret }, actor) => actor.rotate(secret).then(() => ({})),
    "devices/enroll": async (request, actor) => ({ device_id: (await actor.devices.enroll(request))._id }),
    "devices/list": async (request, actor) =>
      viewPage(await devices.page([{ host_id: actor.host._id }], request), deviceView),
  };
}
