import { MusterError } from "./errors.ts";
import type { Labels } from "./fields.ts";
import { limits } from "./limits.ts";

export const DEFAULT_POOL = "default";

/** One term of a selector. Without `values` it asks only whether the label is there. */
export interface Requirement {
  key: string;
  negated: boolean;
  values?: string[];
}

export type Selector = Requirement[];

const KEY = String.raw`[A-Za-z0-9][\w./-]*`;
const VALUE = String.raw`"(?:[^"\\]|\\.)*"|[^,()"=!]*`;
const TERM = new RegExp(
  String.raw`\s*(?:(?<not>!)\s*(?<absent>${KEY})|(?<key>${KEY})` +
    String.raw`(?:\s*(?<operator>==|=|!=)\s*(?<value>${VALUE})|\s+(?<set>in|notin)\s*\((?<list>(?:"(?:[^"\\]|\\.)*"|[^()"])*)\))?)` +
    String.raw`\s*(?:,|$)`,
  "y",
);
const OTHER_QUOTE = /^['\p{Pi}\p{Pf}„]/u;
const LIST_ITEM = new RegExp(String.raw`(${VALUE})\s*(,|$)\s*`, "y");

function refuse(text: string, position: number): never {
  throw new MusterError(
    "invalid_request",
    `The selector cannot be read from "${text.slice(position, position + 40)}". ` +
      "Write terms such as key=value, key!=value, key in (a,b), key notin (a,b), key or !key, between commas. " +
      'Put a value that holds , ( ) = or ! in "double quotes".',
  );
}

function unquote(value: string): string {
  // Taken as part of the value, other quotes would make `site!='oslo'` match everything.
  if (OTHER_QUOTE.test(value)) refuse(value, 0);
  return value.startsWith('"') ? value.slice(1, -1).replace(/\\(.)/g, "$1") : value.trim();
}

function parseList(list: string): string[] {
  const values: string[] = [];
  LIST_ITEM.lastIndex = 0;
  for (;;) {
    const position = LIST_ITEM.lastIndex;
    const [, value = "", separator] = LIST_ITEM.exec(list) ?? refuse(list, position);
    values.push(unquote(value));
    if (!separator) return values;
  }
}

/** Parses a selector in the style of Kubernetes. An empty one matches everything. */
export function parseSelector(source: string): Selector {
  // Runs of white space are folded outside quotes, which keeps the term pattern from backtracking through them.
  const text = source.trim().replace(/("(?:[^"\\]|\\.)*"?)|\s+/g, (_, quoted: string | undefined) => quoted ?? " ");
  const selector: Selector = [];
  for (let position = 0; position < text.length; position = TERM.lastIndex) {
    if (selector.length === limits.selectorTerms) {
      throw new MusterError("invalid_request", `A selector can have at most ${limits.selectorTerms} terms.`);
    }
    TERM.lastIndex = position;
    const { not, absent, key, operator, value, set, list } = TERM.exec(text)?.groups ?? refuse(text, position);
    const requirement: Requirement = {
      key: (absent ?? key) as string,
      negated: not !== undefined || operator === "!=" || set === "notin",
    };
    if (value !== undefined) requirement.values = [unquote(value)];
    if (list !== undefined) requirement.values = parseList(list.trim());
    selector.push(requirement);
  }
  return selector;
}

/** A label as the term that matches it, quoted where need be. */
export function formatTerm(key: string, value: string): string {
  const plain = !/[,()"=!]|^ | $| {2}|[^\S ]/.test(value) && !OTHER_QUOTE.test(value);
  return `${key}=${plain ? value : JSON.stringify(value)}`;
}

/** Keeps a selector to one pool, unless it speaks of pools itself. */
export function withinPool(selector: string, pool: string): string {
  const terms = parseSelector(selector);
  if (terms.some(({ key }) => key === "pool")) return selector;
  return formatTerm("pool", pool) + (terms.length > 0 ? `,${selector}` : "");
}

/** Whatever has no `pool` label is in the default pool. */
export function selectorMatches(selector: Selector, labels: Labels): boolean {
  return selector.every(({ key, negated, values }) => {
    const value = Object.hasOwn(labels, key) ? labels[key] : key === "pool" ? DEFAULT_POOL : undefined;
    return (value !== undefined && (values?.includes(value) ?? true)) !== negated;
  });
}
