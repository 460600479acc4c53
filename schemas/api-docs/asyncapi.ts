import { z } from "zod";
import { device, host } from "../entities/fleet.ts";
import { task } from "../entities/task.ts";
import type { Operation, Operations } from "../operations/define.ts";
import { operations } from "../operations/index.ts";
import { MQTT_PATH } from "../protocol/http.ts";
import { FLEET_SYNCED, type FleetKind, fleetTopic, goneTopic, type Scope, scopePrefix } from "../protocol/topics.ts";
import { accessOf, identifierOf, type Json, jsonSchemaOf, namedSchemas, wireError } from "./shapes.ts";

const CLIENT_IDS: Record<Scope, string> = {
  join: "`join-` and 16 to 64 random letters or digits.",
  host: "The host's id.",
  controller: "The key's id, `-`, and a suffix of the client's choice.",
};

const requestId = z.union([z.string(), z.number()]);
const correlationId = { location: "$message.payload#/request_id" };
const failure = z.object({ request_id: requestId.nullable(), ok: z.literal(false), error: wireError });

interface Section {
  channels: Json;
  operations: Json;
}

function message(payload: z.ZodType, more: Json = {}): Json {
  return { payload: jsonSchemaOf(payload), ...more };
}

function channelRef(name: string, messageName?: string): { $ref: string } {
  return { $ref: `#/channels/${name}${messageName ? `/messages/${messageName}` : ""}` };
}

function scopeChannel(scope: Scope, suffix: string, messages: Json): Json {
  const parameters = { client_id: { description: CLIENT_IDS[scope] } };
  return { address: scopePrefix(scope, "{client_id}") + suffix, parameters, messages };
}

/** Each operation has a topic of its own, and all of a scope's share one for replies. */
function requests(scope: Scope): Section {
  const replyChannel = `${scope}Reply`;
  const replies: Json = { failure: message(failure, { correlationId }) };
  const section: Section = { channels: { [replyChannel]: scopeChannel(scope, "reply", replies) }, operations: {} };
  for (const [name, operation] of Object.entries<Operation>(operations[scope] as Operations)) {
    const id = identifierOf(`${scope}/${name}`);
    const request = z.object({ request_id: requestId.optional(), ...operation.request.shape });
    const success = z.object({ request_id: requestId, ok: z.literal(true), result: operation.result });
    replies[id] = message(success, { correlationId });
    section.channels[id] = scopeChannel(scope, name, { request: message(request, { correlationId }) });
    section.operations[id] = {
      action: "receive",
      summary: operation.summary,
      description: accessOf(operation),
      channel: channelRef(id),
      reply: {
        channel: channelRef(replyChannel),
        messages: [channelRef(replyChannel, id), channelRef(replyChannel, "failure")],
      },
    };
  }
  return section;
}

function announcement(id: string, summary: string, channel: Json): Section {
  return { channels: { [id]: channel }, operations: { [id]: { action: "send", summary, channel: channelRef(id) } } };
}

function fleet(kind: FleetKind, entity: z.ZodType): Section {
  return announcement(identifierOf(`fleet/${kind}`), "What exists when a controller subscribes, then each change.", {
    address: fleetTopic(kind, "{id}"),
    parameters: { id: { description: "The entity's id." } },
    messages: { entity: message(entity) },
  });
}

/** The MQTT interface, from the server's side. */
export function asyncApiDocument(version: string): Json {
  const event = message(z.looseObject({ type: z.string().describe("Ignore a type that you do not know.") }));
  const sections = [
    ...(Object.keys(operations) as Scope[]).map(requests),
    announcement("hostEvent", "What cannot wait for a host's next request.", scopeChannel("host", "event", { event })),
    fleet("hosts", host),
    fleet("devices", device),
    fleet("tasks", task),
    ...(["hosts", "devices"] as const).map((kind) =>
      announcement(
        identifierOf(`fleet/gone/${kind}`),
        "One that was sent has been deleted, or has left the key's pools.",
        {
          address: goneTopic(kind, "{id}"),
          parameters: { id: { description: "The entity's id." } },
          messages: { gone: message(z.object({ id: z.string() })) },
        },
      ),
    ),
    announcement("fleetSynced", "All that existed at the subscription has been sent.", {
      address: FLEET_SYNCED,
      messages: { synced: message(z.object({})) },
    }),
  ];
  const login = { type: "userPassword", description: "A host's or key's id, and its secret. A joining host has none." };
  return {
    asyncapi: "3.1.0",
    info: { title: "Muster", version, description: "What a Muster server takes and sends over MQTT." },
    defaultContentType: "application/json",
    servers: {
      mqtt: { host: "localhost:8883", protocol: "secure-mqtt", protocolVersion: "3.1.1", security: [login] },
      websocket: { host: "localhost:8443", pathname: MQTT_PATH, protocol: "wss", security: [login] },
    },
    channels: Object.assign({}, ...sections.map(({ channels }) => channels)),
    operations: Object.assign({}, ...sections.map((section) => section.operations)),
    components: { schemas: namedSchemas() },
  };
}
