import { z } from "zod";
import { accessOf } from "../../schemas/api-docs/shapes.ts";
import { key } from "../../schemas/entities/access.ts";
import * as entities from "../../schemas/entities/fleet.ts";
import { task } from "../../schemas/entities/task.ts";
import { errorCodes } from "../../schemas/errors.ts";
import { id } from "../../schemas/fields.ts";
import { operations } from "../../schemas/operations/index.ts";
import { scopePrefix } from "../../schemas/protocol/topics.ts";

/** Shapes that get a section of their own, and a link wherever they appear. */
const NAMED = {
  Host: entities.host,
  Device: entities.device,
  Token: entities.token,
  Key: key,
  Task: task,
  History: entities.historyEntry,
};
const SCOPES = {
  join: ["Joining", "{client id}"],
  host: ["Hosts", "{host_id}"],
  controller: ["Controllers", "{client id}"],
};

const jsonSchema = (schema, io) => z.toJSONSchema(schema, { io, unrepresentable: "any" });
const signature = (shape) => JSON.stringify(shape.properties && Object.keys(shape.properties));
const namesBySignature = new Map(
  Object.entries(NAMED).map(([name, schema]) => [signature(jsonSchema(schema, "output")), name]),
);
const nameOf = (shape) => namesBySignature.get(signature(shape));
const link = (name) => `[${name}](#${name.toLowerCase()})`;
const code = (text) => `\`${text}\``;
const row = (cells) => `| ${cells.map((cell) => cell.replaceAll("|", "\\|")).join(" | ")} |`;
const table = (heads, rows) => [row(heads), `|${"---|".repeat(heads.length)}`, ...rows.map(row)].join("\n");

function range(min, max, unit = "") {
  const [low, high] = [min, max].map((n) =>
    Math.abs(n) < Number.MAX_SAFE_INTEGER ? n.toLocaleString("en") : undefined,
  );
  if (low && high) return `, ${low} to ${high}${unit}`;
  if (high) return `, at most ${high}${unit}`;
  return low ? `, at least ${low}${unit}` : "";
}

function typeOf(shape) {
  if (nameOf(shape)) return link(nameOf(shape));
  if (shape.anyOf ?? shape.oneOf) return (shape.anyOf ?? shape.oneOf).map(typeOf).join(" or ");
  if (Array.isArray(shape.type))
    return shape.type.map((type) => typeOf(type === "null" ? { type } : { ...shape, type })).join(" or ");
  if (shape.enum || "const" in shape) return (shape.enum ?? [shape.const]).map(code).join(", ");
  if (shape.format === "date-time") return "time";
  if (shape.contentEncoding) return shape.contentEncoding;
  if (shape.pattern === jsonSchema(id, "input").pattern) return "id";
  if (shape.pattern && !shape.maxLength) return `string matching ${code(shape.pattern)}`;
  if (shape.type === "string") return `string${range(shape.minLength, shape.maxLength, " characters")}`;
  if (shape.type === "array")
    return `list of ${shape.items ? typeOf(shape.items) : "values"}${range(shape.minItems, shape.maxItems, " items")}`;
  if (shape.additionalProperties?.type && !shape.properties) return `map of ${shape.additionalProperties.type}s`;
  return `${shape.type ?? "any JSON"}${range(shape.minimum, shape.maximum)}`;
}

function rowsOf(object, prefix = "") {
  return Object.entries(object.properties ?? {}).flatMap(([name, shape]) => {
    const path = prefix + name;
    const notes = [shape.description, "default" in shape && `Default: ${code(JSON.stringify(shape.default))}.`];
    const own = [
      code(path + (object.required?.includes(name) ? "" : "?")),
      typeOf(shape),
      notes.filter(Boolean).join(" "),
    ];
    const inner = (shape.anyOf ?? [shape]).flatMap((choice) => {
      const child = choice.items ?? choice;
      return nameOf(child) ? [] : rowsOf(child, `${path}${choice.items ? "[]" : ""}.`);
    });
    return [own, ...inner];
  });
}

function fieldsOf(title, shape) {
  if (nameOf(shape)) return `${title}: a ${link(nameOf(shape))}.`;
  const rows = rowsOf(shape);
  return rows.length > 0 ? table([title, "Type", "Notes"], rows) : `${title}: no fields.`;
}

/** The whole of docs/operations.md. */
export function operationsReference() {
  const blocks = [
    "# Operations",
    "Every operation, field and error code. [The protocol](protocol.md) says how to send them, and [limits](limits.md)\n" +
      "has the bounds on labels and free-form data. A field marked `?` may be left out.",
    "This page is generated from `schemas/`. To rewrite it, run `UPDATE_DOCS=1 npx ava test/docs.test.ts`.",
  ];
  for (const [scope, [title, client]] of Object.entries(SCOPES)) {
    blocks.push(`## ${title}`, `Under ${code(scopePrefix(scope, client))}.`);
    for (const [name, operation] of Object.entries(operations[scope])) {
      const { summary, request, result } = operation;
      const shapes = [
        fieldsOf("Request", jsonSchema(request, "input")),
        fieldsOf("Result", jsonSchema(result, "output")),
      ];
      blocks.push(`### ${code(name)}`, [summary, accessOf(operation)].filter(Boolean).join("\n"), ...shapes);
    }
  }
  blocks.push("## Entities");
  for (const [name, schema] of Object.entries(NAMED)) {
    blocks.push(`### ${name}`, table(["Field", "Type", "Notes"], rowsOf(jsonSchema(schema, "output"))));
  }
  const errors = Object.entries(errorCodes).map(([name, meaning]) => [code(name), meaning]);
  return `${[...blocks, "## Error codes", table(["Code", "Meaning"], errors)].join("\n\n")}\n`;
}
