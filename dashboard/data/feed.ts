import { signal } from "@preact/signals";
import type { MqttClient } from "mqtt";
import { MQTT_PATH } from "../../schemas/protocol/http.ts";
import { FLEET_SYNCED } from "../../schemas/protocol/topics.ts";
import { ignoring, isLibraryError, reportUnless } from "../../system/bugs.ts";
import { isFetchFailure, session } from "./api.ts";

const RECONNECT_MS = 1000;
/** Long enough for a hidden tab, whose timers may run only once a minute. */
const KEEPALIVE_SECONDS = 120;

const utf8 = new TextDecoder();

export interface Follower<Entity> {
  /** A connection has opened, and a snapshot follows. */
  opened?(): void;
  entity?(entity: Entity): void;
  synced?(): void;
  closed?(): void;
}

/** Rises whenever what the page shows may be out of date: after an action, or a break in the connection. */
export const refreshCount = signal(0);

export function refreshAll(): void {
  refreshCount.value++;
}

/**
 * Follows fleet topics across reconnects, until the returned function is called. Each follower has a connection of its
 * own, so that `synced` can only mean its own snapshot.
 */
export function follow<Entity>(topics: string[], follower: Follower<Entity>): () => void {
  const credential = session.peek();
  let client: MqttClient | undefined;
  let stopped = false;

  async function connect(): Promise<void> {
    const { default: mqtt } = await import("mqtt");
    if (stopped || !credential) return;
    client = mqtt.connect(`${location.origin.replace("http", "ws")}${MQTT_PATH}`, {
      clientId: `${credential.key_id}-${crypto.randomUUID()}`,
      username: credential.key_id,
      password: credential.secret,
      keepalive: KEEPALIVE_SECONDS,
      timerVariant: "native",
      reconnectPeriod: RECONNECT_MS,
      reconnectOnConnackError: true,
      resubscribe: false,
    });
    client.on("connect", () => {
      follower.opened?.();
      client?.subscribe([...topics, FLEET_SYNCED]);
    });
    client.on("message", (topic, payload) => {
      if (topic === FLEET_SYNCED) follower.synced?.();
      else follower.entity?.(JSON.parse(utf8.decode(payload)));
    });
    client.on("close", () => stopped || follower.closed?.());
    // A close follows every error, and the next request over HTTP tells whether the credential is at fault.
    client.on("error", ignoring(isLibraryError));
  }

  connect().catch((error: unknown) => {
    reportUnless(error, isFetchFailure);
    follower.closed?.();
  });
  return () => {
    stopped = true;
    client?.end(true);
  };
}
