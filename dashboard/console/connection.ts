import { ConsoleClient } from "../../client/console/console-client.ts";
import { InputQueue } from "../../client/console/input-queue.ts";
import { limits } from "../../schemas/limits.ts";
import type { ConsoleCommand, PortStatus, StreamHello, StreamMessage } from "../../schemas/protocol/stream.ts";
import { STREAM_PATH } from "../../schemas/protocol/stream-constants.ts";
import { session } from "../data/api.ts";

const RECONNECT_MS = 1000;
/** Another client, or a run, may change the port's settings, and the host does not announce that. */
const STATUS_MS = 2000;

export interface ConsoleListener {
  /** It is `replayed` if the host read it before this connection. */
  output(data: Uint8Array, replayed: boolean): void;
  /** The state of the connection or the port, as text. It is empty while all is well. */
  state(text: string): void;
  /** Output or input was lost at this point. */
  loss(text: string): void;
  /** Undefined while there is no connection. */
  status(status: PortStatus | undefined): void;
  failure(text: string): void;
}

/** A console over this server's WebSocket. After an outage the output goes on from the byte where it stopped. */
export class ConsoleConnection {
  readonly #taskId: string;
  readonly #port: string | undefined;
  readonly #events: ConsoleListener;
  readonly #client: ConsoleClient<Uint8Array>;
  #socket: WebSocket | undefined;
  #ready = false;
  /** Whether a connection has been lost or refused. Input waits for the first one, which follows the screen closely. */
  #interrupted = false;
  /** Whether the input that is not yet confirmed holds more than a request for the status. */
  #userInput = false;
  readonly #polling = setInterval(() => this.#askStatus(), STATUS_MS);
  #retry: ReturnType<typeof setTimeout> | undefined;

  constructor(taskId: string, port: string | undefined, events: ConsoleListener) {
    this.#taskId = taskId;
    this.#port = port;
    this.#events = events;
    this.#client = new ConsoleClient({
      output: (data, _at, replayed) => events.output(data, replayed),
      gap: (bytes) => events.loss(`${bytes} bytes of output were lost here.`),
      port: ({ state, message }) => events.state(state === "open" ? "" : message),
      done({ error, status }) {
        if (error) events.failure(error);
        if (status) events.status(status);
      },
    });
    this.#connect();
  }

  /** Unlike the library, this keeps no input through an outage: nobody expects old keystrokes to reach the board. */
  send(input: Uint8Array<ArrayBuffer> | ConsoleCommand): void {
    const content = input instanceof Uint8Array ? input : JSON.stringify(input);
    if (!this.#ready && this.#interrupted) this.#events.failure("The console is not connected, so that was not sent.");
    else if (content.length > limits.streamFrameBytes || this.#client.input.full) {
      this.#events.failure("That is too much at once, and was not sent. Paste it in smaller parts.");
    } else {
      this.#userInput = true;
      this.#client.input.add({ content });
    }
  }

  #askStatus(): void {
    if (!this.#ready || !this.#client.input.empty) return;
    this.#userInput = false;
    this.#client.input.add({ content: JSON.stringify({ type: "status" } satisfies ConsoleCommand) });
  }

  close(): void {
    clearTimeout(this.#retry);
    clearInterval(this.#polling);
    if (this.#socket) Object.assign(this.#socket, { onclose: null, onmessage: null }).close();
  }

  #connect(): void {
    const { key_id = "", secret = "" } = session.peek() ?? {};
    const open = this.#client.request(this.#port);
    const socket = new WebSocket(`${location.origin.replace(/^http/, "ws")}${STREAM_PATH}`);
    this.#socket = socket;
    socket.binaryType = "arraybuffer";
    socket.onopen = () =>
      socket.send(JSON.stringify({ key_id, secret, task_id: this.#taskId, open } satisfies StreamHello));
    socket.onmessage = ({ data }: MessageEvent<ArrayBuffer | string>) => {
      if (typeof data !== "string") return this.#client.receiveOutput(new Uint8Array(data));
      const message: StreamMessage = JSON.parse(data);
      if (message.type !== "ready") return this.#client.receiveMessage(message);
      this.#client.connected(socket, message);
      this.#ready = true;
      this.#askStatus();
    };
    socket.onclose = () => {
      const reason = this.#client.disconnected();
      const retry = !reason || reason.code === "unavailable";
      if (this.#userInput && !this.#client.input.empty)
        this.#events.loss("The last input may not have reached the board.");
      this.#client.input = new InputQueue();
      this.#ready = false;
      this.#interrupted = true;
      this.#events.status(undefined);
      this.#events.state(`${reason?.message ?? "The connection was lost."}${retry ? " Reconnecting." : ""}`);
      if (retry) this.#retry = setTimeout(() => this.#connect(), RECONNECT_MS);
    };
  }
}
