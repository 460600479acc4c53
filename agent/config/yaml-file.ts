import { type Document, isAlias, isMap, isNode, isScalar, isSeq, LineCounter, parseDocument, visit } from "yaml";
import type { z } from "zod";
import { messageOf } from "../../schemas/errors.ts";
import { ConfigProblem } from "./config-problem.ts";

const FAULTS_SHOWN = 5;
/** What is under these keys may be a password, which must not reach a log. */
const SECRET_KEYS: PropertyKey[] = ["vars", "power"];
const shapes: Record<string, string> = { array: "a list", object: "keys with values", record: "keys with values" };

/** The node at a path, and where its key starts. A missing path gives the position of its nearest ancestor. */
function locate(document: Document, path: PropertyKey[]): { offset: number; node: unknown } {
  let node: unknown = document.contents;
  let offset = document.contents?.range?.[0] ?? 0;
  for (const step of path) {
    if (isAlias(node)) node = node.resolve(document);
    const pair = isMap(node) ? node.items.find(({ key }) => isScalar(key) && key.value === step) : undefined;
    node = isSeq(node) ? node.items[step as number] : pair?.value;
    const start = pair?.key ?? node;
    if (isNode(start)) offset = start.range?.[0] ?? offset;
  }
  return { offset, node };
}

function describeFound(node: unknown): string {
  if (isSeq(node)) return ", found a list";
  if (isScalar(node) && node.value !== null) return `, found ${JSON.stringify(String(node.value).slice(0, 60))}`;
  return isMap(node) || isAlias(node) ? "" : ", found nothing";
}

function wording(issue: z.core.$ZodRawIssue): string | undefined {
  if (issue.code === "invalid_type") return `expected ${shapes[issue.expected] ?? issue.expected}`;
  if (issue.code !== "unrecognized_keys") return undefined;
  return `unknown key; expected one of ${Object.keys((issue.inst as z.ZodObject).shape).join(", ")}`;
}

/** The parser's own messages end with the text at fault, which may be a password that lacks its quotes. */
function syntaxFault(document: Document): { cause: string; offset: number } | undefined {
  const [error] = document.errors;
  if (error) {
    const cause = error.code === "MULTIPLE_DOCS" ? "A second document starts here" : error.message.replace(/: .*/s, "");
    return { cause, offset: error.pos[0] };
  }
  let fault: { cause: string; offset: number } | undefined;
  const anchors = new Set<string | undefined>();
  visit(document, {
    Node(_, node) {
      const offset = node.range?.[0] ?? 0;
      anchors.add(node.anchor);
      // The parser would drop such a word: a password would be empty, and a selector would match every device.
      if (node.tag?.startsWith("!")) fault ??= { cause: "Put quotes around a value that starts with !", offset };
      if (isAlias(node) && !anchors.has(node.source))
        fault ??= { cause: "Put quotes around a value that starts with *, or define its anchor first", offset };
    },
  });
  return fault;
}

/** Parses YAML with every scalar left as text. Each fault in the Problem gives the file, line, key and expectation. */
export function parseYamlFile<Shape extends z.ZodType>(file: string, text: string, shape: Shape): z.output<Shape> {
  const lineCounter = new LineCounter();
  const lineOf = (offset: number): number => lineCounter.linePos(offset).line;
  // YAML counts a lone carriage return as a line break. The parser does not, and would read one long comment.
  const document = parseDocument(text.replace(/\r\n?/g, "\n"), {
    schema: "failsafe",
    customTags: ["null"],
    merge: true,
    lineCounter,
    prettyErrors: false,
    logLevel: "error",
  });
  const broken = syntaxFault(document);
  if (broken) {
    const { cause, offset } = broken;
    const line = lineOf(offset);
    const message = `${file}:${line}: expected one valid YAML document. ${cause}.`;
    throw new ConfigProblem(message, `Line ${line} is not valid YAML.`);
  }

  let content: unknown;
  try {
    content = document.toJS({ maxAliasCount: 10_000 });
  } catch (cause) {
    throw new ConfigProblem(`${file}: expected valid YAML. ${messageOf(cause)}.`, "It is not valid YAML.", { cause });
  }
  const result = shape.safeParse(content ?? {}, { error: wording });
  if (result.success) return result.data;

  const lines = new Set<number>();
  const faults = result.error.issues.slice(0, FAULTS_SHOWN).map((issue) => {
    const path = issue.code === "unrecognized_keys" ? [...issue.path, ...issue.keys.slice(0, 1)] : issue.path;
    const { offset, node } = locate(document, path);
    const key = path.map((step) => (typeof step === "number" ? `[${step}]` : `.${String(step).slice(0, 60)}`)).join("");
    let message = issue.message;
    if (issue.code === "invalid_key") message = issue.issues[0]?.message ?? message;
    else if (issue.code !== "unrecognized_keys" && !path.some((step) => SECRET_KEYS.includes(step)))
      message += describeFound(node);
    lines.add(lineOf(offset));
    return `${file}:${lineOf(offset)}: ${key.slice(1) || "the top level"}: ${message}`;
  });
  const places = `line${lines.size > 1 ? "s" : ""} ${[...lines].sort((one, other) => one - other).join(", ")}`;
  throw new ConfigProblem(faults.join("\n"), `A key or value is wrong or missing at ${places}.`);
}
