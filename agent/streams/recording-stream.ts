import { Duplex } from "node:stream";
import { limits } from "../../schemas/limits.ts";
import type { PortRecorder } from "./port-recorder.ts";

/**
 * A port as the `serial` action sees it inside a reservation. It reads the recording from the `unmatched` offset
 * on, and writes through the recorder, so the port stays open and the consoles miss nothing.
 */
export class RecordingStream extends Duplex {
  readonly #recorder: PortRecorder;
  readonly #start: number;
  #offset: number;
  #sending = false;

  constructor(recorder: PortRecorder) {
    super();
    this.#recorder = recorder;
    this.#start = Math.max(recorder.unmatched, recorder.replay.start);
    this.#offset = this.#start;
  }

  /** The next `serial` action starts its search after this many bytes of this stream. */
  matched(bytes: number): void {
    this.#recorder.unmatched = this.#start + bytes;
  }

  /** A long recording is read one piece per event loop iteration, so that it does not block other work. */
  override _read(): void {
    setImmediate(this.#pushPiece);
  }

  /** It is done once the bytes have left the port, which the next action may close. */
  override _write(data: Buffer, _encoding: string, done: (error?: Error) => void): void {
    this.#sending = true;
    this.#recorder
      .write(data)
      .then(() => this.#recorder.drained())
      .finally(() => {
        this.#sending = false;
      })
      .then(() => done(), done);
  }

  /** Only closing the port discards the bytes that flow control is holding back. */
  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.#recorder.off("change", this.#pushPiece);
    if (this.#sending) this.#recorder.reopen().then(() => done(error), done);
    else done(error);
  }

  readonly #pushPiece = (): void => {
    const { replay } = this.#recorder;
    if (this.destroyed) return;
    // No match may reach across lost output, so the reader has to start again.
    if (this.#offset < replay.start) return void this.destroy();
    const pieces: Buffer[] = [];
    for (const end = Math.min(replay.end, this.#offset + limits.streamFrameBytes); this.#offset < end; ) {
      const { data } = replay.read(this.#offset, end - this.#offset);
      pieces.push(data);
      this.#offset += data.length;
    }
    if (pieces.length > 0) this.push(Buffer.concat(pieces));
    else this.#recorder.once("change", this.#pushPiece);
  };
}
