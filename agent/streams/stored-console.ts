import { isDeepStrictEqual } from "node:util";
import { DEFAULT_CONSOLE } from "../../schemas/entities/stored-console.ts";
import { StampedLines } from "../../system/stamped-lines.ts";
import { VarMask } from "../actions/mask-vars.ts";
import type { Vars } from "../config/device-values.ts";
import { FRAME_BYTES, type Spool } from "../workspace/spool.ts";
import type { PortRecorder } from "./port-recorder.ts";

/** A UART gives a few bytes at a time, so the start of a line waits this long for its end. */
const UNFINISHED_LINE_MS = 100;

/** Copies a port's output into its reservation's log, with times and with the device's vars masked. It never sees input. */
export class StoredConsole {
  readonly #spool: Spool;
  readonly #name: string;
  readonly #lines = new StampedLines();
  #masking: { vars: Vars; mask: VarMask } | undefined;
  #unfinished: Buffer = Buffer.alloc(0);
  #timer: NodeJS.Timeout | undefined;

  constructor(recorder: PortRecorder, spool: Spool, vars: () => Vars) {
    this.#spool = spool;
    this.#name = (recorder.name ?? DEFAULT_CONSOLE).replace(/[^\w-]/g, "-");
    recorder.on("output", (data) => this.#maskFor(vars()).write(data));
    recorder.on("notice", (text) => this.#add(this.#lines.remark(text)));
  }

  /** Writes what has been held back. */
  end(): void {
    this.#masking?.mask.end();
    this.#write(Infinity);
  }

  /** A config reload may bring a new secret. */
  #maskFor(vars: Vars): VarMask {
    if (this.#masking && isDeepStrictEqual(vars, this.#masking.vars)) return this.#masking.mask;
    this.#masking?.mask.end();
    this.#masking = { vars, mask: new VarMask(vars, (data) => this.#add(this.#lines.output(data, new Date()))) };
    return this.#masking.mask;
  }

  #add(stamped: Buffer): void {
    this.#unfinished = Buffer.concat([this.#unfinished, stamped]);
    const whole = this.#unfinished.lastIndexOf("\n") + 1;
    if (this.#unfinished.length - whole >= FRAME_BYTES) this.#write(Infinity);
    else if (whole > 0) this.#write(whole);
    if (this.#unfinished.length > 0) this.#timer ??= setTimeout(() => this.#write(Infinity), UNFINISHED_LINE_MS);
  }

  #write(bytes: number): void {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    this.#spool.writeConsole(this.#name, this.#unfinished.subarray(0, bytes));
    this.#unfinished = this.#unfinished.subarray(bytes);
  }
}
