import { TerminalText } from "../../../client/console/terminal-text.ts";
import type { Notice, Reservation, SerialConsole } from "../../../client/index.ts";
import { messageOf, Problem } from "../../../schemas/errors.ts";
import { limits } from "../../../schemas/limits.ts";
import { within } from "../../../system/async.ts";
import { isProblem } from "../../../system/bugs.ts";

/** A host that takes longer than this to answer is taken to be out of reach. */
export const ANSWER_MS = 15_000;
/** How long a reading of the console waits for output that is still on its way. */
const CATCH_UP_MS = 2000;

/** A device's console for a series of tests. It keeps what each has printed, and what has gone wrong around it. */
export class SessionConsole {
  /** Why the port is not open, while it is not. */
  portFault: string | undefined;
  /** The last loss of the connection or of output or input, and when it was last in effect. */
  #outage: { message: string; until: number } | undefined;
  #serial: SerialConsole | Problem = new Problem("The console is not open.");
  #chunks: Buffer[] = [];
  #bytes = 0;

  /** A device may have no console, so a refusal is kept for whoever tries to use it. */
  async open(reservation: Reservation, port: string | undefined): Promise<void> {
    const onNotice = (notice: Notice): void => this.#onNotice(notice);
    try {
      this.#serial = (await reservation.console({ port, onNotice })).on("data", (data: Buffer) => this.#keep(data));
    } catch (error) {
      if (!isProblem(error)) throw error;
      this.#serial = new Problem(messageOf(error));
    }
  }

  get serial(): SerialConsole {
    if (this.#serial instanceof Problem) throw this.#serial;
    if (this.#serial.errored) throw this.#serial.errored;
    return this.#serial;
  }

  /** Notes an event at its place in the output. */
  remark(message: string): void {
    const midLine = (this.#chunks.at(-1)?.at(-1) ?? 0x0a) !== 0x0a;
    this.#keep(Buffer.from(`${midLine ? "\n" : ""}[muster: ${message}]\n`));
  }

  /** The end of the output since the last `clear`, as a terminal shows it. */
  async text(): Promise<string> {
    await this.#hostAnswers(CATCH_UP_MS);
    const kept = Buffer.concat(this.#chunks).subarray(-limits.sessionConsoleBytes);
    const terminal = new TerminalText(0, false);
    terminal.write(kept);
    const dropped = this.#bytes - kept.length;
    return (dropped > 0 ? `[muster: ${dropped} earlier bytes are left out.]\n` : "") + terminal.text;
  }

  /** Neither `text` nor a later `expect` sees the output so far. */
  async clear(): Promise<void> {
    await this.#hostAnswers(CATCH_UP_MS);
    if (!(this.#serial instanceof Problem)) this.#serial.skipOutput();
    [this.#chunks, this.#bytes] = [[], 0];
  }

  /** Rejects if the host cannot be heard now, or could not at some time after `since`, on the monotonic clock. */
  async requireHost(since: number): Promise<void> {
    if (this.#serial instanceof Problem) return;
    if (!(await this.#hostAnswers(ANSWER_MS)) && !this.portFault && this.#outage?.until !== Infinity)
      throw new Problem(`Its host has not answered for ${ANSWER_MS / 1000} s.`);
    if (this.#serial.errored) throw this.#serial.errored;
    if (this.#outage && this.#outage.until >= since) throw new Problem(this.#outage.message);
  }

  /** The answer follows all earlier output. It would wait behind input that is held for an absent port. */
  async #hostAnswers(ms: number): Promise<boolean> {
    if (this.#serial instanceof Problem || this.portFault || this.#outage?.until === Infinity) return false;
    return within(ms, this.#serial.status());
  }

  #onNotice(notice: Notice): void {
    const { type, message } = notice;
    if (type === "opening") return;
    if (type === "port") {
      const before = this.portFault;
      this.portFault = notice.state === "away" ? message : undefined;
      if (before === this.portFault) return;
    } else if (type === "link" && !notice.up) this.#outage = { message, until: Infinity };
    else if (type === "link") this.#outage &&= { ...this.#outage, until: performance.now() };
    else if (type !== "old_agent") this.#outage = { message, until: performance.now() };
    this.remark(message);
  }

  #keep(data: Buffer): void {
    this.#bytes += data.length;
    // Joining now and then bounds both the bytes and the number of chunks.
    if (this.#chunks.push(data) > 64)
      this.#chunks = [Buffer.concat(this.#chunks).subarray(-limits.sessionConsoleBytes)];
  }
}
