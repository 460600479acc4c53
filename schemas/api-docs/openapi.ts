import { z } from "zod";
import { sha256 } from "../entities/task.ts";
import { errorCodes } from "../errors.ts";
import { controllerOperations } from "../operations/controller.ts";
import type { ControllerOperation } from "../operations/define.ts";
import { httpStatusOf, METRICS_PATH, operationPath, taskFilePath, uploadPath } from "../protocol/http.ts";
import { accessOf, identifierOf, type Json, jsonSchemaOf, namedSchemas, refTo, wireError } from "./shapes.ts";

const BYTES = { "application/octet-stream": {} };
const TEXT = { "text/plain": { schema: { type: "string" } } };

function asJson(schema: z.ZodType): Json {
  return { "application/json": { schema: jsonSchemaOf(schema) } };
}

function responses(description: string, content: Json): Json {
  return { 200: { description, content }, default: refTo("responses", "Failure") };
}

function pathParameters(...names: string[]): Json[] {
  return names.map((name) => ({ name, in: "path", required: true, schema: { type: "string" } }));
}

function post(name: string, operation: ControllerOperation): Json {
  return {
    operationId: identifierOf(name),
    tags: [name.split("/")[0]],
    summary: operation.summary,
    description: accessOf(operation),
    requestBody: { required: !operation.request.safeParse({}).success, content: asJson(operation.request) },
    responses: responses("The result. Any change has been stored.", asJson(operation.result)),
  };
}

function filePaths(): Json {
  const upload = {
    operationId: "filesUpload",
    tags: ["files"],
    summary: "Upload an input under its SHA-256, for this key's tasks to name.",
    description: "Least role: runner.",
    parameters: pathParameters("sha256"),
    requestBody: { required: true, content: BYTES },
    responses: responses("It is stored.", asJson(z.object({ sha256 }))),
  };
  const download = {
    operationId: "filesDownload",
    tags: ["files"],
    summary: "Download an input or output of a task.",
    description: "Only for the task's submitter and admins.",
    parameters: pathParameters("task_id", "sha256"),
    responses: responses("The file.", BYTES),
  };
  return { [uploadPath("{sha256}")]: { put: upload }, [taskFilePath("{task_id}", "{sha256}")]: { get: download } };
}

function monitoringPaths(): Json {
  const get = (operationId: string, summary: string, more: Json): Json => ({
    get: { operationId, tags: ["monitoring"], summary, responses: { 200: ok }, ...more },
  });
  const ok = { description: "It does.", content: TEXT };
  return {
    "/healthz": get("healthz", "Ask whether the process serves.", { security: [] }),
    "/readyz": get("readyz", "Ask whether MongoDB answers.", {
      security: [],
      responses: { 200: ok, 503: { description: "It does not.", content: TEXT } },
    }),
    [METRICS_PATH]: get("metrics", "Read Prometheus metrics, with a key that is not confined.", {
      responses: responses("The metrics.", TEXT),
    }),
  };
}

/** The controllers' HTTP interface. */
export function openApiDocument(version: string): Json {
  const operations = Object.entries(controllerOperations as Record<string, ControllerOperation>);
  const codes = Object.entries(httpStatusOf).map(
    ([code, status]) => `- ${status} \`${code}\`: ${errorCodes[code as keyof typeof errorCodes]}`,
  );
  return {
    openapi: "3.1.0",
    info: { title: "Muster", version, description: "What a controller can ask of a Muster server over HTTP." },
    security: [{ key: [] }],
    paths: {
      ...Object.fromEntries(operations.map(([name, each]) => [operationPath(name), { post: post(name, each) }])),
      ...filePaths(),
      ...monitoringPaths(),
    },
    components: {
      schemas: namedSchemas(),
      responses: { Failure: { description: codes.join("\n"), content: asJson(z.object({ error: wireError })) } },
      securitySchemes: { key: { type: "http", scheme: "bearer", bearerFormat: "KEY_ID.SECRET" } },
    },
  };
}
