import type { Document } from "mongodb";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import { parseSelector, type Requirement } from "../../schemas/selector.ts";
import { requirementConditions } from "../model/labels.ts";
import { type Viewer, visibleTo } from "../model/operator.ts";
import { RUNNING_STATES, type WorkStore } from "../model/work.ts";
import { idPrefix } from "../storage/queries.ts";
import type { Names } from "./names.ts";
import { containing, everyWord, IN_TIME, inFields, inIds, inLabels, withIds, wordsOf } from "./words.ts";

type TaskSearch = ValidRequest<"controller", "tasks/list">;

const TASK_ID = /^t_[0-9a-z]{6,}$/;

/** The stored selectors that ask for the label. Tasks share a few, and an index gives each of them once. */
async function targetsWith({ collection }: WorkStore, { key, values }: Requirement): Promise<string[]> {
  const pipeline = [
    { $match: { selector: { $gte: "" } } },
    { $sort: { selector: 1 } },
    { $group: { _id: "$selector" } },
    { $match: { _id: containing(key) } },
  ];
  const asksForIt = (term: Requirement): boolean =>
    term.key === key && !term.negated && (!values || values.some((value) => term.values?.includes(value)));
  const targets: string[] = [];
  for await (const { _id: selector } of collection.aggregate<{ _id: string }>(pipeline, IN_TIME)) {
    if (parseSelector(selector).some(asksForIt)) targets.push(selector);
  }
  return targets;
}

/** A task has its own labels, its pool, and the labels that its target asks for. */
async function labelCondition(store: WorkStore, requirement: Requirement, names: Names): Promise<Document> {
  const { key, negated } = requirement;
  const targets = key === "pool" ? [] : names.counted("target", key, await targetsWith(store, requirement));
  const [own] = requirementConditions([requirement]) as [Document];
  if (targets.length === 0) return own;
  return negated ? { ...own, selector: { $nin: targets } } : { $or: [own, { selector: { $in: targets } }] };
}

/** The ways in which a word can fit what a task was asked to do, and by whom. The ids are those that the word names. */
export function inSubmission(word: string, deviceIds: string[], keyIds: string[]): Document[] {
  return [
    ...inFields(word, "action", "selector", "roles.selector"),
    ...inIds(word, "_id", "device_id", "submitter"),
    ...withIds(deviceIds, "device_id"),
    ...withIds(keyIds, "submitter"),
  ];
}

/** `scans`: no index narrows these conditions. Only fields that every viewer of a task may read are searched. */
export async function taskConditions(
  { selector = "", host_id, device_id, states, search }: TaskSearch,
  viewer: Viewer,
  names: Names,
  store: WorkStore,
): Promise<{ conditions: Document[]; scans: boolean }> {
  const labels = await Promise.all(parseSelector(selector).map((term) => labelCondition(store, term, names)));
  const conditions = [...labels, ...visibleTo(viewer)];
  if (host_id) conditions.push({ "attempts.host_id": host_id });
  if (device_id) conditions.push({ "attempts.device_id": device_id });
  if (states) {
    conditions.push({ state: { $in: states.flatMap((state) => (state === "running" ? RUNNING_STATES : state)) } });
  }
  const words = wordsOf(search);
  const found = await everyWord(words, async (word) => {
    if (TASK_ID.test(word)) return [idPrefix(word)];
    const { hosts, devices, keys } = await names.findAll(word);
    return [
      ...inSubmission(word, devices, keys),
      inLabels(word),
      ...inIds(word, "attempts.device_id", "attempts.host_id"),
      ...withIds(devices, "attempts.device_id"),
      ...withIds(hosts, "attempts.host_id"),
    ];
  });
  return {
    conditions: [...conditions, ...found],
    scans: words.length > 0 && !words.some((word) => TASK_ID.test(word)),
  };
}
