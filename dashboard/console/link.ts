import { limits } from "../../schemas/limits.ts";
import type { ConsoleCommand, PortStatus, StreamHello, StreamMessage } from "../../schemas/protocol/stream.ts";
import { MESSAGE_COST, STAMP_BYTES, STREAM_PATH } from "../../schemas/protocol/stream-constants.ts";
import { session } from "../data/api.ts";

const RECONNECT_MS = 1000;

export interface LinkEvents {
  /** It is `replayed` if the host read it before this connection. */
  output(data: Uint8Array, replayed: boolean): void;
  /** How things stand. It is empty while all is well. */
  state(text: string): void;
  /** Something is missing at this place in the output. */
  loss(text: string): void;
  status(status: PortStatus): void;
  failure(text: string): void;
}

/** A console over this server's WebSocket. After an outage the output goes on from the byte where it stopped. */
export class ConsoleLink {
  readonly #taskId: string;
  readonly #port: string | undefined;
  readonly #events: LinkEvents;
  #socket: WebSocket | undefined;
  #ready = false;
  #offset = 0;
  #live = 0;
  #confirmed = 0;
  /** The cost of each message that the host has not confirmed. */
  #unconfirmed: number[] = [];
  #retry: ReturnType<typeof setTimeout> | undefined;

  constructor(taskId: string, port: string | undefined, events: LinkEvents) {
    this.#taskId = taskId;
    this.#port = port;
    this.#events = events;
    this.#connect();
  }

  /** Keys are not saved up for later: nobody would expect them to reach the board then. */
  send(input: Uint8Array<ArrayBuffer> | ConsoleCommand): void {
    const content = input instanceof Uint8Array ? input : JSON.stringify(input);
    const waiting = this.#unconfirmed.reduce((sum, cost) => sum + cost, 0);
    if (!this.#ready) this.#events.failure("The console is not connected, so that was not sent.");
    else if (content.length > limits.streamFrameBytes || waiting > limits.streamWindowBytes) {
      this.#events.failure("That is too much at once, and was not sent. Pipe it to `muster console`.");
    } else {
      this.#unconfirmed.push(content.length + MESSAGE_COST);
      this.#socket?.send(content);
    }
  }

  close(): void {
    clearTimeout(this.#retry);
    if (this.#socket) Object.assign(this.#socket, { onclose: null, onmessage: null }).close();
  }

  #connect(): void {
    const { key_id = "", secret = "" } = session.peek() ?? {};
    const viewer = [...crypto.getRandomValues(new Uint32Array(3))].join("_");
    const open = { type: "console", port: this.#port, viewer, offset: this.#offset } as const;
    const socket = new WebSocket(`${location.origin.replace(/^http/, "ws")}${STREAM_PATH}`);
    let end: Extract<StreamMessage, { type: "end" }> | undefined;
    this.#socket = socket;
    socket.binaryType = "arraybuffer";
    socket.onopen = () =>
      socket.send(JSON.stringify({ key_id, secret, task_id: this.#taskId, open } satisfies StreamHello));
    socket.onmessage = ({ data }: MessageEvent<ArrayBuffer | string>) => {
      if (typeof data !== "string") {
        this.#offset += data.byteLength - STAMP_BYTES;
        this.#events.output(new Uint8Array(data, STAMP_BYTES), this.#offset <= this.#live);
        return;
      }
      const message: StreamMessage = JSON.parse(data);
      if (message.type === "end") end = message;
      else this.#hear(message);
    };
    socket.onclose = () => {
      const passing = !end || end.code === "unavailable";
      if (this.#unconfirmed.splice(0).length > 0) this.#events.loss("The last input may not have reached the board.");
      this.#ready = false;
      this.#events.state(`${end?.message ?? "The connection was lost."}${passing ? " Reconnecting." : ""}`);
      if (passing) this.#retry = setTimeout(() => this.#connect(), RECONNECT_MS);
    };
  }

  #hear(message: StreamMessage): void {
    if (message.type === "ready") {
      this.#ready = true;
      this.#live = message.live ?? 0;
      this.#confirmed = 0;
      this.send({ type: "status" });
    } else if (message.type === "port") this.#events.state(message.state === "open" ? "" : message.message);
    else if (message.type === "gap") {
      this.#offset += message.bytes;
      this.#events.loss(`${message.bytes} bytes of output were lost here.`);
    } else if (message.type === "done") {
      this.#unconfirmed.splice(0, message.count - this.#confirmed);
      this.#confirmed = message.count;
      if (message.error) this.#events.failure(message.error);
      if (message.status) this.#events.status(message.status);
    }
  }
}
