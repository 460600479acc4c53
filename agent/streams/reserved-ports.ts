import { setMaxListeners } from "node:events";
import type { WebSocket } from "ws";
import { MOST_CONSOLES } from "../../schemas/entities/stored-console.ts";
import { MusterError, messageOf } from "../../schemas/errors.ts";
import type { ConsoleRequest, PortState } from "../../schemas/protocol/stream.ts";
import { isProblem } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";
import type { Action, Hook } from "../config/device-actions.ts";
import type { Device } from "../devices/device.ts";
import { choosePort, type DeviceLock, type Recording, type SharedPorts } from "../devices/device-lock.ts";
import type { Port } from "../discovery/resolve-devices.ts";
import { PortRecorder } from "./port-recorder.ts";
import { type Handover, handoverTo, usesSerial } from "./port-use.ts";
import { RecordingStream } from "./recording-stream.ts";
import { Viewer } from "./viewer.ts";

/** Viewers that have left are remembered up to this many, in case they come back. */
const VIEWERS_REMEMBERED = 1024;

/** A reserved device's serial ports. Some are recorded from the start, and the others from their first viewer. */
export class ReservedPorts implements SharedPorts {
  readonly #device: Device;
  readonly #lock: DeviceLock;
  readonly #onRecorder: (recorder: PortRecorder) => void;
  readonly #recorders: PortRecorder[] = [];
  readonly #viewers = new Map<string, Viewer>();
  readonly #closing = new AbortController();
  /** Why the ports are to stay closed, if they are. */
  #stoppedState: PortState | undefined = { state: "lent", message: "The reservation is being set up." };

  /** `first` names the ports to record from the start, with undefined for the default one. */
  constructor(
    device: Device,
    lock: DeviceLock,
    onRecorder: (recorder: PortRecorder) => void,
    first: (string | undefined)[],
  ) {
    this.#device = device;
    this.#lock = lock;
    this.#onRecorder = onRecorder;
    if (device.resolved.spec.driver !== "none") for (const name of first) this.#addRecorder(name);
    // Each viewer that is timing a modem line step adds a listener.
    setMaxListeners(0, this.#closing.signal);
  }

  async record(): Promise<void> {
    if (this.#closing.signal.aborted) return;
    this.#stoppedState = undefined;
    this.#expectPorts();
    await Promise.all(this.#recorders.map((recorder) => recorder.start()));
  }

  /** The hook may power the board on, so recording starts first. If the hook may need the port, it is only held. */
  async beginHook(before: Hook | undefined): Promise<void> {
    await this.record();
    if (before && usesSerial(before)) await this.#stopRecording("The before hook has the port.", handoverTo(before));
  }

  async beginAction(action: Action): Promise<void> {
    // The `serial` action shares the port. It sets a mark only if it sends, since listening does not affect the board.
    if (action.builtin === "serial") return;
    const took_port = usesSerial(action);
    if (took_port) await this.#stopRecording(`The action ${action.name} has the port.`, handoverTo(action));
    else this.#expectPorts();
    for (const recorder of this.#recorders) recorder.setMark({ action: action.name, took_port });
  }

  faultOf(name: string | undefined): string | undefined {
    try {
      const { state, message } = this.#recorderFor(name).state;
      return state === "open" ? undefined : message;
    } catch (error) {
      if (error instanceof MusterError) return error.message;
      throw error;
    }
  }

  opened(name: string | undefined, signal: AbortSignal): Promise<void> {
    this.#expectPorts();
    return this.#recorderFor(name).opened(signal);
  }

  settled(name: string | undefined): Promise<void> {
    return this.#recorderFor(name).settled();
  }

  openRecording(name: string | undefined, sender?: string): Recording {
    const recorder = this.#recorderFor(name);
    if (sender !== undefined) {
      for (const each of this.#recorders) each.setMark({ action: sender });
      this.#expectPorts();
    }
    return new RecordingStream(recorder);
  }

  close(): Promise<void> {
    this.#closing.abort();
    return this.#stopRecording("The reservation has ended.");
  }

  attach(socket: WebSocket, { port, viewer: viewerId, offset }: ConsoleRequest): void {
    const recorder = this.#recorderFor(port);
    const key = `${this.#recorders.indexOf(recorder)} ${viewerId}`;
    const viewer = this.#viewers.get(key) ?? new Viewer(recorder, this.#closing.signal);
    this.#viewers.set(key, viewer);
    viewer.attach(socket, offset);
    for (const [oldKey, old] of this.#viewers) {
      if (this.#viewers.size <= VIEWERS_REMEMBERED) break;
      if (!old.connected) this.#viewers.delete(oldKey);
    }
  }

  async #stopRecording(message: string, handover?: Handover): Promise<void> {
    if (handover && this.#closing.signal.aborted) return;
    const state: PortState = { state: "lent", message };
    this.#stoppedState = state;
    await Promise.all(this.#recorders.map((recorder) => recorder.stop(state, handover)));
  }

  #expectPorts(): void {
    for (const recorder of this.#recorders) recorder.retryQuickly();
  }

  /** A port can be named by its own name, by its part's, or not at all. All must lead to the same recorder. */
  #recorderFor(name: string | undefined): PortRecorder {
    const { parts, spec } = this.#device.resolved;
    if (spec.driver === "none") throw new MusterError("not_found", `${spec.name} has no serial port.`);
    const port = this.#portOf(name);
    const whole = parts.every(({ present }) => present) && parts.some(({ ports }) => ports.length > 0);
    const sameAbsentPort = (recorder: PortRecorder): boolean => (recorder.name ?? "console") === (name ?? "console");
    const known = this.#recorders.find((recorder) =>
      port ? this.#portOf(recorder.name) === port : sameAbsentPort(recorder),
    );
    try {
      if (whole && !known?.replay.end) choosePort(spec.name, parts, name);
    } catch (error) {
      throw new MusterError("not_found", messageOf(error));
    }
    if (known) return known;
    if (this.#recorders.length >= MOST_CONSOLES)
      throw new MusterError("conflict", `At most ${MOST_CONSOLES} ports can be followed.`);
    const recorder = this.#addRecorder(name);
    void (this.#stoppedState ? recorder.stop(this.#stoppedState) : recorder.start());
    return recorder;
  }

  #addRecorder(name: string | undefined): PortRecorder {
    const recorder = new PortRecorder(this.#lock, name, () => this.#portOf(name)?.uart);
    this.#recorders.push(recorder);
    this.#onRecorder(recorder);
    return recorder;
  }

  #portOf(name: string | undefined): Port | undefined {
    return tryIgnoring(isProblem, () => choosePort("", this.#device.resolved.parts, name).port);
  }
}
