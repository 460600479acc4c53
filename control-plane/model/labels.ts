import type { Document } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import type { Labels } from "../../schemas/fields.ts";
import { limits } from "../../schemas/limits.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import { DEFAULT_POOL, parseSelector, type Selector } from "../../schemas/selector.ts";

/** The labels that selectors see, and the same as `key=value` tags, which one index can cover. */
export interface Labelled {
  labels: Labels;
  tags: string[];
}

type LabelChange = Pick<ValidRequest<"controller", "hosts/label">, "set" | "remove">;

/** Merges layers of labels. A later layer outranks an earlier one. */
export function mergeLabels(...layers: (Labels | undefined)[]): Labelled {
  const labels: Labels = Object.assign({}, ...layers);
  const tags = [`pool=${labels.pool ?? DEFAULT_POOL}`];
  for (const key of Object.keys(labels)) if (key !== "pool") tags.push(`${key}=${labels[key]}`);
  return { labels, tags };
}

/** The labels that a host may give itself or a device: all but `pool`. */
export function selfAssigned({ pool: _ignored, ...labels }: Labels = {}): Labels {
  return labels;
}

export function sameLabels(one: Labels, other: Labels): boolean {
  const keys = Object.keys(one);
  return keys.length === Object.keys(other).length && keys.every((key) => one[key] === other[key]);
}

/** An operator's labels after a change. `visible` is every label that the entity shows now. */
export function changeOperatorLabels(own: Labels, visible: Labels, { set, remove = [] }: LabelChange): Labels {
  const foreign = remove.find((key) => Object.hasOwn(visible, key) && !Object.hasOwn(own, key));
  if (foreign !== undefined) {
    throw new MusterError(
      "conflict",
      `The label ${foreign} comes from the host or its token, so it cannot be removed here. Set it to override it.`,
    );
  }
  const changed = Object.fromEntries(Object.entries({ ...own, ...set }).filter(([key]) => !remove.includes(key)));
  if (Object.keys(changed).length > limits.labels) {
    throw new MusterError("invalid_request", `An operator can set at most ${limits.labels} labels. Remove some first.`);
  }
  return changed;
}

export function describeLabelChange({ set = {}, remove = [] }: LabelChange): string {
  const terms = [...Object.entries(set).map(([key, value]) => `${key}=${value}`), ...remove.map((key) => `${key}-`)];
  return terms.join(" ").slice(0, 200).toWellFormed();
}

/** A selector as conditions on `tags`. They agree with `selectorMatches`. */
export function selectorConditions(selector = ""): Document[] {
  return requirementConditions(parseSelector(selector));
}

export function requirementConditions(requirements: Selector): Document[] {
  return requirements.map(({ key, negated, values }) => {
    // A key holds no character that is special in a pattern but the dot.
    const tags = values?.map((value) => `${key}=${value}`) ?? [new RegExp(`^${key.replaceAll(".", "\\.")}=`)];
    return { tags: negated ? { $nin: tags } : { $in: tags } };
  });
}
