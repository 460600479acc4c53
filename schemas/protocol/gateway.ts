import type { Principal } from "./topics.ts";

/** The contract between the broker, which carries bytes, and the control plane, which gives them meaning. */
export interface Gateway {
  /** Verifies a claimed principal. Rejects with ConnectionRefused. The session is always closed in the end. */
  open(principal: Principal, peer: Peer): Promise<Session>;
}

/** One connection, as the control plane sees it. */
export interface Peer {
  readonly address: string;
  /** The prefix of this connection's request, reply and event topics. */
  readonly scope: string;
  readonly closed: boolean;
  /** It has so much left to read that more should wait, if it can. */
  readonly behind: boolean;
  readonly filters: readonly string[];
  wants(topic: string): boolean;
  /** Delivers to this connection alone, if it has subscribed. A peer that falls too far behind is closed. */
  send(topic: string, payload: string): void;
  /** Settles once what was sent has left, or the connection has closed. */
  drained(): Promise<void>;
  close(reason: string): void;
}

/** The control plane's side of one connection. No method throws. */
export interface Session {
  /** A request, in the order sent. The broker has already checked that it is within the connection's scope. */
  receive(operation: string, payload: Buffer): void;
  /** The filters granted by one SUBSCRIBE packet. */
  subscribed?(filters: string[]): void;
  /** Starts no more requests, and settles once each has been answered and the peer has been told to go elsewhere. */
  finish(): Promise<void>;
  close(reason: string): void;
}
