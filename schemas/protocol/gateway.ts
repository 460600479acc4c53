import type { Principal } from "./topics.ts";

/** The interface between the broker, which handles MQTT, and the control plane, which handles the requests. */
export interface Gateway {
  /** Verifies a claimed principal. Rejects with ConnectionRefused. The session is always closed in the end. */
  open(principal: Principal, connection: MqttConnection): Promise<MqttSession>;
}

/** One connection, as the control plane sees it. */
export interface MqttConnection {
  readonly address: string;
  /** The prefix of this connection's request, reply and event topics. */
  readonly scope: string;
  readonly closed: boolean;
  /** Its send buffer is filling up, so further messages should wait if they can. */
  readonly behind: boolean;
  readonly filters: readonly string[];
  wants(topic: string): boolean;
  /** Delivers to this connection alone, if it has subscribed. A peer that falls too far behind is closed. */
  send(topic: string, payload: string): void;
  /** Resolves once what was sent has left, or the connection has closed. */
  drained(): Promise<void>;
  close(reason: string): void;
}

/** The control plane's side of one connection. No method throws. */
export interface MqttSession {
  /** A request, in the order sent. The broker has already checked that it is within the connection's scope. */
  receive(operation: string, payload: Buffer): void;
  /** The filters granted by one SUBSCRIBE packet. */
  subscribed?(filters: string[]): void;
  /** Starts no more requests. Resolves once each is answered and the client is told to try another server. */
  finish(): Promise<void>;
  close?(reason: string): void;
}
