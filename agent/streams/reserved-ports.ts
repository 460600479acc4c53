import { setMaxListeners } from "node:events";
import type { WebSocket } from "ws";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import type { ConsoleRequest, PortState } from "../../schemas/protocol/stream.ts";
import { isProblem, reportUnless } from "../../system/bugs.ts";
import type { Action } from "../config/actions-of-device.ts";
import type { Device } from "../devices/device.ts";
import { choosePort, type DeviceLock, type Recorder, type Recording } from "../devices/device-lock.ts";
import type { Port } from "../discovery/resolve-devices.ts";
import { PortRecorder } from "./port-recorder.ts";
import { needsPortClosed, usesSerial } from "./port-use.ts";
import { RecordedPort } from "./recorded-port.ts";
import { Viewer } from "./viewer.ts";

const MOST_TAPS = 16;
/** Viewers that have left are remembered up to this many, in case they come back. */
const VIEWERS_REMEMBERED = 1024;

/** The serial ports of a reserved device. The usual one is recorded from the start, and another from its first viewer. */
export class ReservedPorts implements Recorder {
  readonly #device: Device;
  readonly #hold: DeviceLock;
  readonly #taps: PortRecorder[] = [];
  readonly #viewers = new Map<string, Viewer>();
  readonly #closing = new AbortController();
  /** Why the ports are to stay closed, if they are. */
  #givenUp: PortState | undefined = { state: "lent", message: "The reservation is being set up." };

  constructor(device: Device, hold: DeviceLock) {
    this.#device = device;
    this.#hold = hold;
    this.#addTap(undefined);
    // Every viewer that is holding a line listens.
    setMaxListeners(0, this.#closing.signal);
  }

  async take(): Promise<void> {
    if (this.#closing.signal.aborted) return;
    this.#givenUp = undefined;
    this.#expectPorts();
    await Promise.all(this.#taps.map((tap) => tap.start()));
  }

  async beginAction(action: Action): Promise<void> {
    // It shares the port, and sets a mark only if it sends: listening does nothing to the board.
    if (action.builtin === "serial") return;
    const took_port = usesSerial(action);
    if (took_port) await this.#lend(`The action ${action.name} has the port.`, action);
    else this.#expectPorts();
    for (const tap of this.#taps) tap.setMark({ action: action.name, took_port });
  }

  openRecording(name: string | undefined, sender?: string): Recording {
    const tap = this.#tapFor(name);
    if (sender !== undefined) {
      if (tap.state.state !== "open") throw new Problem(tap.state.message);
      for (const each of this.#taps) each.setMark({ action: sender });
      this.#expectPorts();
    }
    return new RecordedPort(tap);
  }

  close(): Promise<void> {
    this.#closing.abort();
    return this.#lend("The reservation has ended.");
  }

  attach(socket: WebSocket, { port, viewer: viewerId, offset }: ConsoleRequest): void {
    const tap = this.#tapFor(port);
    const key = `${this.#taps.indexOf(tap)} ${viewerId}`;
    const viewer = this.#viewers.get(key) ?? new Viewer(tap, this.#closing.signal);
    this.#viewers.set(key, viewer);
    viewer.attach(socket, offset);
    for (const [oldKey, old] of this.#viewers) {
      if (this.#viewers.size <= VIEWERS_REMEMBERED) break;
      if (!old.connected) this.#viewers.delete(oldKey);
    }
  }

  async #lend(message: string, borrower?: Action): Promise<void> {
    const state: PortState = { state: "lent", message };
    this.#givenUp = state;
    await Promise.all(
      this.#taps.map((tap) => {
        const tty = this.#portOf(tap.name)?.path;
        return tap.stop(state, tty && borrower && !needsPortClosed(borrower, tty) ? tty : undefined);
      }),
    );
  }

  #expectPorts(): void {
    for (const tap of this.#taps) tap.expectPort();
  }

  /** A port can go by its own name, by its part's, or by none, and all must lead to one tap. */
  #tapFor(name: string | undefined): PortRecorder {
    const { parts, blueprint } = this.#device.placement;
    const port = this.#portOf(name);
    const whole = parts.every(({ present }) => present) && parts.some(({ ports }) => ports.length > 0);
    const sameAbsentPort = (tap: PortRecorder): boolean => (tap.name ?? "console") === (name ?? "console");
    const known = this.#taps.find((tap) => (port ? this.#portOf(tap.name) === port : sameAbsentPort(tap)));
    try {
      if (whole && !known?.replay.end) choosePort(blueprint.name, parts, name);
    } catch (error) {
      throw new MusterError("not_found", messageOf(error));
    }
    if (known) return known;
    if (this.#taps.length >= MOST_TAPS)
      throw new MusterError("conflict", `At most ${MOST_TAPS} ports can be followed.`);
    const tap = this.#addTap(name);
    void (this.#givenUp ? tap.stop(this.#givenUp) : tap.start());
    return tap;
  }

  #addTap(name: string | undefined): PortRecorder {
    const tap = new PortRecorder(this.#hold, name, () => this.#portOf(name)?.uart);
    this.#taps.push(tap);
    return tap;
  }

  #portOf(name: string | undefined): Port | undefined {
    try {
      return choosePort("", this.#device.placement.parts, name).port;
    } catch (error) {
      return reportUnless(error, isProblem);
    }
  }
}
