import type { Duplex } from "node:stream";
import { Problem } from "../../schemas/errors.ts";
import type { Action } from "../config/device-actions.ts";
import type { Uart } from "../config/schema.ts";
import type { Part, Port, ResolvedDevice } from "../discovery/resolve-devices.ts";
import type { OpenOptions, PortStream } from "./port-controls.ts";
import type { RemotePorts } from "./remote-ports.ts";
import { openSimulatedPort } from "./simulated-board.ts";

export interface PortOfPart {
  part: Part;
  port: Port;
}

function portsOf(parts: Part[]): PortOfPart[] {
  return parts.flatMap((part) => part.ports.map((port) => ({ part, port })));
}

export function choosePort(device: string, parts: Part[], name: string | undefined): PortOfPart {
  const all = portsOf(parts);
  const wanted = name ?? (parts.length === 1 && all.length === 1 ? all[0]?.port.name : "console");
  const fitting = all.filter(({ part, port }) => port.name === wanted || part.name === wanted);
  if (fitting[0] && fitting.length === 1) return fitting[0];
  if (all.length === 0) throw new Problem(`${device} has no serial port now. Check that it is plugged in and powered.`);
  const names = all.map(({ port }) => port.name).join(", ");
  throw new Problem(`${device} has no single port called ${wanted} now. Name one of: ${names}.`);
}

/** Changes if the port is no longer the same file on the same hardware. */
function locationOf({ part, port }: PortOfPart): string {
  return [port.path, part.usb?.busPath, part.usb?.address].join();
}

/** A port that is being recorded, as a stream that begins with the output that no `serial` action has matched yet. */
export interface Recording extends Duplex {
  /** Says that a match ended after so many bytes of this stream. */
  matched(bytes: number): void;
}

/** The ports that a reservation keeps open for its consoles, as the actions inside it see them. */
export interface SharedPorts {
  /** Lends the ports to the action if it may need them, and marks its start in their output. */
  beginAction(action: Action): Promise<void>;
  /** Takes the ports back, if they were lent. */
  record(): Promise<void>;
  /** Why the port is not open, if it is not. */
  faultOf(name: string | undefined): string | undefined;
  opened(name: string | undefined, signal: AbortSignal): Promise<void>;
  /** Resolves when the wait after the port's opening is over. */
  settled(name: string | undefined): Promise<void>;
  /** `sender` names an action that will send, whose start is marked. */
  openRecording(name: string | undefined, sender?: string): Recording;
}

/** The exclusive use of one device. Meanwhile it is busy, keeps its config, and is tracked into a bootloader. */
export class DeviceLock {
  /** Set once a reservation accepts runs. */
  sharedPorts: SharedPorts | undefined;
  readonly #name: string;
  readonly #rescan: () => Promise<ResolvedDevice>;
  readonly #remotePorts: RemotePorts;
  readonly #free: () => Promise<void>;
  readonly #streams = new Map<Duplex, { location: string; closed: Promise<unknown> }>();
  #released: Promise<void> | undefined;

  constructor(
    name: string,
    remotePorts: RemotePorts,
    rescan: () => Promise<ResolvedDevice>,
    free: () => Promise<void>,
  ) {
    this.#name = name;
    this.#remotePorts = remotePorts;
    this.#rescan = rescan;
    this.#free = free;
  }

  /** The device's parts and ports, as they are after this call. It rejects rather than guess. */
  async resolve(): Promise<Part[]> {
    const { parts, conflicting, fault } = await this.#rescan();
    if (this.#released) throw new Problem(`${this.#name} has been released.`);
    if (conflicting) throw new Problem(`${this.#name} cannot be used. ${fault}`);
    return parts.map(({ name, present, usb, socket, ports, fault }) => {
      const reason = usb?.unreadable ?? (present && !usb && ports.length === 0 ? fault : undefined);
      if (reason) throw new Problem(`Cannot tell where ${this.#name} is now: ${reason}`);
      return { name, present, usb, socket, ports };
    });
  }

  /** A port by its name, or by its part's if that has only one. With no name: the only port, else `console`. */
  async findPort(name?: string): Promise<PortOfPart> {
    return choosePort(this.#name, await this.resolve(), name);
  }

  /** Opens a port that `findPort` names. Destroy the stream to close it. `settings` override the config's. */
  async open(name?: string, settings?: Uart, options: OpenOptions = {}): Promise<PortStream & { where: PortOfPart }> {
    const chosen = await this.findPort(name).catch(async (error: unknown) => {
      await options.held?.close();
      throw error;
    });
    const stream = await this.#openPort(chosen.port, { ...chosen.port.uart, ...settings }, options);
    const closed = new Promise((resolve) => stream.once("close", resolve));
    this.#streams.set(stream, { location: locationOf(chosen), closed });
    stream.once("close", () => this.#streams.delete(stream));
    try {
      // The tty's name could have passed to another board between the scan and the open.
      if (locationOf(await this.findPort(name)) === locationOf(chosen)) return Object.assign(stream, { where: chosen });
      throw new Problem(`${this.#name} was plugged in again while its port was being opened. Try again.`);
    } catch (error) {
      stream.destroy();
      await closed;
      throw error;
    }
  }

  /** Disconnects from those of these that are on terminal servers, until the function that it gives is called. */
  async lendRemotePorts(urls: string[]): Promise<() => Promise<unknown>> {
    const lent = await Promise.all([...new Set(urls)].flatMap((url) => this.#remotePorts.get(url)?.lend() ?? []));
    return () => Promise.all(lent.map((takeBack) => takeBack()));
  }

  /** Closes the ports that have gone. `serialport` misses a hang-up between two reads, and then reads for ever. */
  closeMissingPorts({ parts }: ResolvedDevice): void {
    const locations = portsOf(parts).map(locationOf);
    for (const [stream, { location }] of this.#streams) if (!locations.includes(location)) stream.destroy();
  }

  /** Closes every port that is still open, then frees the device. Calling it again does no more. */
  release(): Promise<void> {
    for (const stream of this.#streams.keys()) stream.destroy();
    this.#released ??= Promise.all([...this.#streams.values()].map(({ closed }) => closed)).then(this.#free);
    return this.#released;
  }

  async #openPort({ path, url }: Port, uart: Uart, options: OpenOptions): Promise<PortStream> {
    const remote = this.#remotePorts.get(url);
    if (remote) return remote.open(uart, options);
    return path
      ? (await import("./serial-port.ts")).openSerialPort(path, uart, options)
      : openSimulatedPort(this.#name);
  }
}
