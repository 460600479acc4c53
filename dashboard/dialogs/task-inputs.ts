import type { ActionVariant, ParamSpec, Signature } from "../../schemas/entities/signature.ts";
import type { InputFile, Task } from "../../schemas/entities/task.ts";
import { type InputFault, readInputs } from "../../schemas/inputs.ts";
import { INPUT_NAME } from "../../schemas/patterns.ts";
import { shellWord } from "../../schemas/text.ts";

export type Kind = InputFault["kind"];

/** One parameter or file in the form. */
export interface Entry {
  id: string;
  kind: Kind;
  name: string;
  /** A `field` counts only while the action declares its name. A `row` has a name that the user can edit. */
  source: "field" | "row" | "earlier";
  text?: string;
  /** An earlier task's parameter in its own type, until its text is edited. */
  value?: unknown;
  file?: File | InputFile | undefined;
}

let lastId = 0;

export function newEntry(entry: Omit<Entry, "id">): Entry {
  return { id: entry.source === "field" ? `${entry.kind} ${entry.name}` : `${++lastId}`, ...entry };
}

function textOf(value: unknown): string {
  if (Array.isArray(value)) return value.map((word) => shellWord(String(word))).join(" ");
  return typeof value === "string" ? value : JSON.stringify(value);
}

export function entriesOf({ params = {}, files = {} }: Partial<Task> = {}): Entry[] {
  return [
    ...Object.entries(params)
      .filter(([, value]) => value !== null)
      .map(([name, value]) => newEntry({ kind: "parameter", source: "earlier", name, value, text: textOf(value) })),
    ...Object.entries(files).map(([name, file]) => newEntry({ kind: "file", source: "earlier", name, file })),
  ];
}

/** The fields to offer where devices differ: all that any of them takes. */
export function mergedSignature(variants: ActionVariant[]): Required<Omit<Signature, "needs_any_of">> {
  const signatures = variants.flatMap(({ signature }) => signature ?? []);
  const params = new Map<string, ParamSpec>();
  for (const [name, spec] of signatures.flatMap((each) => Object.entries(each.params ?? {}))) {
    const seen = params.get(name) ?? spec;
    if (seen.choices && spec.choices)
      params.set(name, { ...seen, choices: [...new Set([...seen.choices, ...spec.choices])] });
    else params.set(name, seen.type === spec.type ? seen : { type: "string", optional: seen.optional });
  }
  return {
    params: Object.fromEntries(params),
    files: Object.fromEntries(signatures.flatMap((each) => Object.entries(each.files ?? {}))),
    any_files: signatures.some(({ any_files }) => any_files),
  };
}

export function isDeclared({ kind, name, source }: Entry, { params = {}, files = {} }: Signature): boolean {
  return source !== "row" && Object.hasOwn(kind === "file" ? files : params, name);
}

const SHELL_WORD = /(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^\s'"\\])+/g;

/** Splits a command as a shell does, and expands nothing. Undefined if a quote is left open. */
function wordsOf(text: string): string[] | undefined {
  if (text.replace(SHELL_WORD, "").trim()) return undefined;
  const unquote = (_: string, single?: string, double?: string, escaped?: string): string =>
    single ?? escaped ?? (double as string).replace(/\\(["\\$`])/g, "$1");
  return text.match(SHELL_WORD)?.map((word) => word.replace(/'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)/g, unquote));
}

export interface FormInputs {
  params: Record<string, unknown>;
  files: Record<string, File | InputFile>;
  /** Empty if some device would accept the rest, or might. `entry` is missing for what is required and not given. */
  faults: (InputFault & { entry?: Entry | undefined })[];
}

function faultInRow({ kind, name, text, file, value }: Entry, taken: object): string | undefined {
  if (!name) return `Give this ${kind} the name that the action knows it by.`;
  if (!INPUT_NAME.test(name) && value === undefined)
    return `"${name}" cannot be a ${kind}'s name. Use a letter, and then letters, digits, _ or -.`;
  if (!text && !file && value === undefined) return `The ${kind} ${name} is empty. Fill it in, or remove it.`;
  return Object.hasOwn(taken, name) ? `The ${kind} ${name} is given twice. Remove one.` : undefined;
}

/** What the form would send, checked as the server and the host will check it. */
export function readEntries(action: string, entries: Entry[], variants: ActionVariant[]): FormInputs {
  const signature = mergedSignature(variants);
  const inputs: FormInputs = { params: {}, files: {}, faults: [] };
  const given = entries.filter((entry) => {
    const filled = entry.text || entry.file || entry.value !== undefined;
    return isDeclared(entry, signature) ? filled : entry.source !== "field" && (filled || entry.name);
  });
  for (const entry of given) {
    const { kind, name, text = "", value, file } = entry;
    const typed = value ?? (signature.params[name]?.type === "command" ? wordsOf(text) : text);
    const message =
      faultInRow(entry, kind === "file" ? inputs.files : inputs.params) ??
      (typed === undefined && "Close the command's quotes.");
    if (message) inputs.faults.push({ kind, name, message, entry });
    else if (file) inputs.files[name] = file;
    else inputs.params[name] = typed;
  }
  if (inputs.faults.length > 0) return inputs;
  const [closest = []] = variants
    .map(({ signature }) => (signature ? readInputs({ action, ...inputs }, signature).faults : []))
    .sort((one, other) => one.length - other.length);
  const entryOf = (fault: InputFault) => given.find(({ kind, name }) => kind === fault.kind && name === fault.name);
  return { ...inputs, faults: closest.map((fault) => ({ ...fault, entry: entryOf(fault) })) };
}
