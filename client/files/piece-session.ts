import { once, setMaxListeners } from "node:events";
import { Agent, type IncomingMessage, request } from "node:http";
import type { Duplex } from "node:stream";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import { fromWire, type WireError } from "../../schemas/protocol/envelope.ts";
import { formatBearer } from "../../schemas/protocol/http.ts";
import {
  BODY_BYTES,
  type PieceReplies,
  type PieceRequest,
  type PieceStep,
  piecesPath,
} from "../../schemas/protocol/pieces.ts";
import { onAbort } from "../../system/async.ts";
import { ignoring, isLibraryError, isSyntaxError } from "../../system/bugs.ts";
import type { Packed } from "../../system/compression.ts";
import { FlowWindow } from "../../system/flow-window.ts";
import { decodeBody, encodeBody } from "../../system/pieces/frames.ts";
import { tryIgnoring } from "../../system/try.ts";
import type { HttpEndpoint } from "../transport/http-endpoint.ts";

const SMALLEST_BATCH_BYTES = 24 * 1024;
const MOST_CONNECTIONS = 6;
const ERROR_BYTES = 16 * 1024;

interface SessionOptions {
  taskId: string | undefined;
  stallMs: number;
  /** The most that one request moves. */
  requestBytes: number;
  signal: AbortSignal | undefined;
}

/** Nothing was heard for as long as a request may take. */
export class Stalled extends MusterError {
  constructor(ms: number) {
    super("unavailable", `The transfer stalled: the server was silent for ${Math.round(ms / 1000)} s.`);
  }
}

/** The refusal is the server's own, or else that of a proxy in front of it. */
async function refusalIn(response: IncomingMessage): Promise<Problem> {
  let text = "";
  for await (const chunk of response.setEncoding("utf8")) {
    text += chunk;
    if (text.length > ERROR_BYTES) break;
  }
  const error = tryIgnoring(isSyntaxError, () => (JSON.parse(text) as { error?: WireError } | null)?.error);
  if (typeof error?.code === "string") return fromWire(error);
  const status = response.statusCode as number;
  const message = `A proxy in front of the server answered a transfer with the HTTP status ${status}.`;
  if (status >= 500 || status === 408 || status === 429) return new MusterError("unavailable", message);
  return new Problem(`${message} It must pass POST requests to /v1/ with bodies of 1 MiB.`);
}

/** One try of a transfer: its requests to one server, over connections that it reuses. The first failure ends them all. */
export class PieceSession {
  /** Paces the requests that carry pieces. */
  readonly window: FlowWindow;
  readonly #server: HttpEndpoint;
  readonly #taskId: string | undefined;
  readonly #stallMs: number;
  readonly #ended = new AbortController();
  readonly #agent = new Agent({ keepAlive: true, maxSockets: MOST_CONNECTIONS });
  readonly #stopListening: ((() => void) | undefined)[];

  constructor(server: HttpEndpoint, { taskId, stallMs, requestBytes, signal }: SessionOptions) {
    this.window = new FlowWindow(SMALLEST_BATCH_BYTES, requestBytes);
    this.#server = server;
    this.#taskId = taskId;
    this.#stallMs = stallMs;
    setMaxListeners(0, this.signal);
    const moved = (): void => this.end(new MusterError("unavailable", "The connection to the server was lost."));
    this.#stopListening = [
      signal && onAbort(signal, () => this.end(signal.reason)),
      server.abandoned && onAbort(server.abandoned, moved),
    ];
    const createConnection = (_options: unknown, done: (error: unknown, socket?: Duplex) => void): void =>
      void server.connect(this.signal).then((socket) => {
        if (this.signal.aborted) socket.destroy();
        done(this.signal.reason, socket);
      }, done);
    Object.assign(this.#agent, { createConnection });
  }

  /** Its reason is the first failure. */
  get signal(): AbortSignal {
    return this.#ended.signal;
  }

  end(reason?: unknown): void {
    this.#ended.abort(reason);
    this.#agent.destroy();
  }

  close(): void {
    for (const stop of this.#stopListening) stop?.();
    this.end();
  }

  /** Like `Promise.all`, but a failure ends the session, and nothing is still running once this has settled. */
  async all(work: Promise<unknown>[]): Promise<void> {
    await Promise.all(work.map((each) => each.catch((error: unknown) => this.end(error))));
    this.signal.throwIfAborted();
  }

  /** Sends one request. `receive` gets the reply's pieces as they arrive. */
  async call<Step extends PieceStep>(
    step: Step,
    fields: PieceRequest<Step>,
    { send, receive }: { send?: Packed[]; receive?: (pieces: AsyncIterable<Packed>) => Promise<void> } = {},
  ): Promise<PieceReplies[Step]> {
    const body = await encodeBody(fields, send);
    this.signal.throwIfAborted();
    const { authority, credential } = this.#server;
    const headers = { authorization: formatBearer(credential), host: authority, "content-length": body.length };
    const path = piecesPath(step, this.#taskId);
    const outgoing = request({ agent: this.#agent, method: "POST", path, headers, signal: this.signal });
    const silence = setTimeout(() => this.end(new Stalled(this.#stallMs)), this.#stallMs);
    try {
      outgoing
        .on(
          "error",
          ignoring(isLibraryError, () => this.signal.aborted),
        )
        .end(body);
      const [response] = (await once(outgoing, "response", { signal: this.signal })) as [IncomingMessage];
      if (response.statusCode !== 200) throw await refusalIn(response);
      async function* heard(): AsyncIterable<Buffer> {
        for await (const chunk of response) {
          silence.refresh();
          yield chunk;
        }
      }
      const { head, pieces } = await decodeBody(heard(), BODY_BYTES);
      await receive?.(pieces);
      // Only a reply that has been read to its end frees the connection.
      for await (const _ of pieces);
      return JSON.parse(head.toString());
    } catch (error) {
      this.signal.throwIfAborted();
      if (error instanceof Problem || !isLibraryError(error)) throw error;
      throw new MusterError("unavailable", `The transfer broke off (${messageOf(error)}).`);
    } finally {
      clearTimeout(silence);
    }
  }
}
