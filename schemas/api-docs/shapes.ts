import { z } from "zod";
import { auditEntry, key } from "../entities/access.ts";
import { device, historyEntry, host, token } from "../entities/fleet.ts";
import { task } from "../entities/task.ts";
import { type ErrorCode, errorCodes } from "../errors.ts";
import type { ControllerOperation, Operation } from "../operations/define.ts";

export type Json = Record<string, unknown>;

export const wireError = z.object({
  code: z.enum(Object.keys(errorCodes) as [ErrorCode, ...ErrorCode[]]),
  message: z.string(),
  retry_after_ms: z.int().optional(),
  internal: z.literal(true).optional(),
});

/** Shapes that are written once and referred to, so that generated clients get a type for each. */
const NAMED = new Map<unknown, string>([
  [host, "Host"],
  [device, "Device"],
  [task, "Task"],
  [token, "Token"],
  [key, "Key"],
  [auditEntry, "AuditEntry"],
  [historyEntry, "HistoryEntry"],
  [wireError, "Error"],
]);

export function refTo(section: string, name: string): { $ref: string } {
  return { $ref: `#/components/${section}/${name}` };
}

/** Results are read as input too: that leaves them open to the fields which a later server may add. */
export function jsonSchemaOf(schema: z.ZodType, defining = false): Json {
  const { $schema: _, ...json } = z.toJSONSchema(schema, {
    io: "input",
    unrepresentable: "any",
    override({ zodSchema, jsonSchema }) {
      const name = NAMED.get(zodSchema);
      if (!name || (defining && zodSchema === (schema as unknown))) return;
      for (const keyword of Object.keys(jsonSchema)) delete jsonSchema[keyword];
      Object.assign(jsonSchema, refTo("schemas", name));
    },
  });
  return json;
}

export function namedSchemas(): Json {
  return Object.fromEntries([...NAMED].map(([schema, name]) => [name, jsonSchemaOf(schema as z.ZodType, true)]));
}

/** `hosts/list` as `hostsList`. */
export function identifierOf(path: string): string {
  return path.replace(/[/-](\w)/g, (_, letter: string) => letter.toUpperCase());
}

/** Who may call an operation, in words. */
export function accessOf(operation: Operation | ControllerOperation): string | undefined {
  return "role" in operation ? `Least role: ${operation.role}.${operation.audited ? " Audited." : ""}` : undefined;
}
