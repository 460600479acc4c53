// In a pair of servers, a change takes a moment to reach the other. With one server, these waits are over at once.
import { batched } from "../../control-plane/storage/batcher.ts";
import { until } from "./process.ts";
import { asController, watching } from "./raw-client.ts";

export const apart = ({ url, controllerUrl = url }) => controllerUrl !== url;

/** A server takes in a task only after the hosts, devices and tasks that were stored before it. */
async function sendMarker(server, from, to) {
  const at = (controllerUrl) => ({ ...server, controllerUrl });
  const [sender, watcher] = await Promise.all([asController(at(from)), watching(at(to), "tasks/+")]);
  const { task_id } = await sender.call("tasks/submit", { action: "marker", selector: "" });
  await until(() => watcher.messages.some(({ body }) => body.task_id === task_id));
  await watcher.call("tasks/cancel", { task_id });
  await Promise.all([sender.end(), watcher.end()]);
}

const senders = new Map();

/** A marker takes two connections, so concurrent tests share the next one. */
function nextMarker(server, from, to) {
  const route = `${from} ${to} ${server.dataDir}`;
  if (!senders.has(route))
    senders.set(
      route,
      batched((waiting) => sendMarker(server, from, to).then(() => waiting)),
    );
  return senders.get(route)();
}

/** Resolves once the hosts' server knows all that controllers have done so far. */
export const hostServerCaughtUp = (server) => apart(server) && nextMarker(server, server.controllerUrl, server.url);

/** Resolves once the controllers' server knows all that hosts have done so far. */
export const controllerServerCaughtUp = (server) =>
  apart(server) && nextMarker(server, server.url, server.controllerUrl);
