import type { Document } from "mongodb";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import { ATTACHED } from "../model/device.ts";
import { HAS_PROBLEMS } from "../model/host.ts";
import { selectorConditions } from "../model/labels.ts";
import { canSee, type Viewer, visibleTo } from "../model/operator.ts";
import type { WorkRecord } from "../model/work.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";
import type { Names } from "./names.ts";
import { containing, everyWord, inFields, inIds, inLabels, withIds, wordsOf } from "./words.ts";

type HostSearch = ValidRequest<"controller", "hosts/list">;
type DeviceSearch = ValidRequest<"controller", "devices/list">;

const TROUBLES = {
  conflict: { conflict: { $exists: true } },
  problem: HAS_PROBLEMS,
  fault: { "state.presence": "faulty" },
};

function sharedConditions({ selector, state, online, trouble }: HostSearch | DeviceSearch, viewer: Viewer): Document[] {
  const conditions = [...selectorConditions(selector), ...visibleTo(viewer)];
  if (state !== undefined) conditions.push({ "state.admission": state });
  if (online !== undefined) conditions.push(online ? ATTACHED : { "state.presence": "offline" });
  if (trouble !== undefined) conditions.push(TROUBLES[trouble]);
  return conditions;
}

export async function hostConditions(request: HostSearch, viewer: Viewer): Promise<Document[]> {
  const conditions = sharedConditions(request, viewer);
  if (request.host_id) conditions.push({ _id: request.host_id });
  const words = await everyWord(wordsOf(request.search), (word) => [
    ...inFields(word, "name", "hostname", "hardware_serial", "address"),
    ...inIds(word, "_id"),
    inLabels(word),
  ]);
  return [...conditions, ...words];
}

/** The locks that such work has. A device's own lock is its id, and no other lock is any device's id. */
function locksOf(tasks: OpenTasks, wanted: (holder: WorkRecord) => boolean): string[] {
  return [...tasks.holders()].filter(wanted).flatMap(({ held_devices = [] }) => held_devices);
}

/** A word such as `rack-7/esp` is the end of a host's name and the start of a device's. */
async function inPath(word: string, names: Names): Promise<Document[]> {
  const [, host, device = ""] = /^([^/]+)\/(.*)$/.exec(word) ?? [];
  const $in = host ? await names.find("host", word, containing(host, { after: "$" })) : [];
  return $in.length > 0 ? [{ host_id: { $in }, name: containing(device, { before: "^" }) }] : [];
}

export async function deviceConditions(
  request: DeviceSearch,
  viewer: Viewer,
  names: Names,
  tasks: OpenTasks,
): Promise<Document[]> {
  const { host_id, held, holder, search } = request;
  const heldBy = (keyIds: string[]): string[] =>
    keyIds.length > 0 ? locksOf(tasks, (work) => keyIds.includes(work.submitter) && canSee(viewer, work)) : [];
  const conditions = sharedConditions(request, viewer);
  if (host_id) conditions.push({ host_id });
  if (held !== undefined) conditions.push({ _id: { [held ? "$in" : "$nin"]: locksOf(tasks, () => true) } });
  if (holder) conditions.push({ _id: { $in: heldBy([holder]) } });
  const words = await everyWord(wordsOf(search), async (word) => [
    ...inFields(word, "name", "local_ref", "driver.type"),
    ...inIds(word, "_id", "host_id"),
    inLabels(word),
    // The serial numbers of a board's parts are in no label.
    { "driver.metadata": containing(word, { before: '"serial":"[^"]*' }) },
    ...withIds(await names.find("host", word), "host_id"),
    ...withIds(names.counted("held device", word, heldBy(await names.find("key", word))), "_id"),
    ...(await inPath(word, names)),
  ]);
  return [...conditions, ...words];
}
