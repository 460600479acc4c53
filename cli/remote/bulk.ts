import type { Controller, ControllerOperation, Request, Result } from "../../client/index.ts";
import { isRetryable, messageOf, Problem } from "../../schemas/errors.ts";
import type { Labels } from "../../schemas/fields.ts";
import { ignoring, isAbort } from "../../system/bugs.ts";
import { exitCodeFor, UsageProblem } from "../exit-codes.ts";
import { readLines } from "../line-file.ts";
import { counted, printJson, printToStderr } from "../terminal.ts";
import type { TargetFlags } from "./flags.ts";
import { settleAll, withController } from "./requests.ts";
import { type Columns, printTable } from "./tables.ts";

const MAX_PROBLEMS_SHOWN = 10;

type Operation = Extract<ControllerOperation, `${"host" | "device" | "task" | "token" | "key"}s/${string}`>;

/** One operation on many entities. `hosts/drain` finds each with `hosts/resolve`, and sends its `host_id`. */
interface BulkAction<N extends Operation> {
  operation: N;
  /** The request's fields, other than the id. */
  fields?: Partial<Request<N>>;
  columns: Columns<Result<N>>;
  select?(controller: Controller, selector: string): Promise<Result<N>[]>;
  /** Runs before the changed entities are printed. */
  after?(controller: Controller, changed: Result<N>[]): Promise<void>;
}

function nounAndVerb(operation: Operation): [noun: string, verb: string] {
  return operation.split("s/") as [string, string];
}

/** Splits `lab-1 site=berlin rack-` into what to label, what to set and what to remove. */
export function splitLabelArguments(words: string[]): { references: string[]; set: Labels; remove: string[] } {
  const isChange = (word: string): boolean => word.includes("=") || word.endsWith("-");
  const changes = words.filter(isChange);
  if (changes.length === 0) throw new UsageProblem("Give a label to set as key=value, or one to remove as key-.");
  const pairs = changes.filter((word) => word.includes("=")).map((word) => word.split(/=(.*)/s, 2));
  return {
    references: words.filter((word) => !isChange(word)),
    set: Object.fromEntries(pairs),
    remove: changes.filter((word) => !word.includes("=")).map((word) => word.slice(0, -1)),
  };
}

/** A selector can match more than its author expects, so its matches are shown before anything is changed. */
export async function confirm<N extends Operation>(
  { operation, columns }: BulkAction<N>,
  matches: Result<N>[],
  total = matches.length,
): Promise<void> {
  const [noun, verb] = nounAndVerb(operation);
  const what = `${verb} ${counted(total, noun)}`;
  if (!process.stdin.isTTY) throw new UsageProblem(`This would ${what}. Add --yes to go ahead.`);
  printTable(matches, columns, printToStderr);
  if (total > matches.length) printToStderr(`and ${total - matches.length} more`);
  const { createInterface } = await import("node:readline/promises");
  const terminal = createInterface({ input: process.stdin, output: process.stderr });
  const answer = (await terminal.question(`This will ${what}. Go ahead? [y/N] `).catch(ignoring(isAbort))) ?? "";
  terminal.close();
  if (!/^y(es)?$/i.test(answer.trim())) throw new Problem("Nothing was changed.");
}

async function findTargets<N extends Operation>(
  controller: Controller,
  action: BulkAction<N>,
  references: string[],
  { selector, yes }: TargetFlags,
): Promise<Result<N>[]> {
  const [noun, verb] = nounAndVerb(action.operation);
  if (selector !== undefined && action.select) {
    const matches = await action.select(controller, selector);
    if (matches.length === 0) throw new Problem(`No ${noun} to ${verb} matches ${selector}.`);
    if (!yes) await confirm(action, matches);
    return matches;
  }
  const outcomes = await settleAll(references, (reference) =>
    controller.request(`${noun}s/resolve` as N, { reference } as Request<N>),
  );
  const problems = outcomes.flatMap((outcome) => (outcome.status === "rejected" ? [outcome.reason as Error] : []));
  if (problems.length === 0) return outcomes.map((outcome) => (outcome as PromiseFulfilledResult<Result<N>>).value);
  if (references.length === 1) throw problems[0];
  const outage = problems.find(isRetryable);
  if (outage) throw outage;
  for (const problem of problems.slice(0, MAX_PROBLEMS_SHOWN)) printToStderr(`muster: ${problem.message}`);
  throw new Problem(`${problems.length} of ${references.length} could not be found, so nothing was changed.`);
}

/** A spreadsheet may quote each name, and end its line with the separators of empty columns. */
async function readNames(path: string, noun: string): Promise<string[]> {
  const cells = (await readLines(path, `a list of ${noun}s`)).map(({ text }) => text.replace(/(?<![,;])[,;]+$/, ""));
  const names = cells.map((cell) => /^"(.*)"$/.exec(cell)?.[1]?.replaceAll('""', '"') ?? cell).filter(Boolean);
  if (names.length === 0) throw new Problem(`${path} names no ${noun}. Put one name or id on each line.`);
  return names;
}

/** An empty selector matches everything, and is most often a shell variable that was not set. */
export function refuseEmptySelector({ selector }: TargetFlags): void {
  if (selector?.trim() === "") throw new UsageProblem("The selector is empty. To match everything, use `pool`.");
}

/** Finds every target, and only then calls `work`. */
export async function withTargets<N extends Operation>(
  action: BulkAction<N>,
  named: string[],
  flags: TargetFlags,
  work: (controller: Controller, targets: Result<N>[]) => Promise<void>,
): Promise<void> {
  const [noun, verb] = nounAndVerb(action.operation);
  const ways = [named.length > 0, flags.selector !== undefined, flags.file !== undefined].filter(Boolean);
  if (ways.length !== 1)
    throw new UsageProblem(`Say which to ${verb} in one way: by name or id, --selector or --file.`);
  refuseEmptySelector(flags);
  const references = flags.file === undefined ? named : await readNames(flags.file, noun);
  await withController(flags, async (controller) =>
    work(controller, await findTargets(controller, action, references, flags)),
  );
}

/** The operations are safe to repeat, so they succeed on a host or device that someone else has already changed. */
function reportUnchanged(noun: string, before: object[], after: object[]): void {
  if (noun !== "host" && noun !== "device") return;
  const versionOf = (entity: object): string => {
    const fields = entity as Record<string, unknown>;
    return `${fields[`${noun}_id`]} ${fields.revision}`;
  };
  const earlier = new Set(before.map(versionOf));
  const same = after.filter((entity) => earlier.has(versionOf(entity))).length;
  const which =
    after.length === 1 ? `The ${noun} was` : `${same} of the ${after.length} ${noun}s ${same === 1 ? "was" : "were"}`;
  if (same > 0) printToStderr(`muster: ${which} already so, and did not change.`);
}

/** With `--json`, one named target prints an object and all else an array. */
export function runBulk<N extends Operation>(
  action: BulkAction<N>,
  named: string[],
  flags: TargetFlags,
): Promise<void> {
  return withTargets(action, named, flags, async (controller, targets) => {
    const [noun] = nounAndVerb(action.operation);
    const idField = `${noun}_id`;
    const ids = [...new Set(targets.map((target) => target[idField as keyof Result<N>]))];
    const outcomes = await settleAll(ids, (id) =>
      controller.request(action.operation, { ...action.fields, [idField]: id } as Request<N>),
    );
    const changed: Result<N>[] = [];
    for (const [index, outcome] of outcomes.entries()) {
      if (outcome.status === "fulfilled") changed.push(outcome.value);
      else if (ids.length === 1) throw outcome.reason;
      else {
        printToStderr(`muster: ${ids[index]}: ${messageOf(outcome.reason)}`);
        process.exitCode = exitCodeFor(outcome.reason);
      }
    }
    reportUnchanged(noun, targets, changed);
    await action.after?.(controller, changed);
    if (flags.json) printJson(named.length === 1 ? changed[0] : changed);
    else if (changed.length > 0) printTable(changed, action.columns);
  });
}
