import type { Logger } from "pino";
import { messageOf } from "../../schemas/errors.ts";
import { isLibraryError, isProblem, reportUnless } from "../../system/bugs.ts";
import { parsePortUrl } from "../config/port-url.ts";
import type { Uart } from "../config/schema.ts";
import type { DeviceSpec } from "../discovery/device-spec.ts";
import type { RemoteState } from "../discovery/resolve-devices.ts";
import type { RemotePort } from "./remote-port.ts";

/** The host's ports on terminal servers, by URL. */
export class RemotePorts {
  readonly #ports = new Map<string, RemotePort>();
  /** Why a port has no pty. */
  readonly #failures = new Map<string, string>();
  readonly #log: Logger;
  readonly #onChange: () => void;

  /** `onChange` is called when a port comes or goes. */
  constructor(log: Logger, onChange: () => void) {
    this.#log = log;
    this.#onChange = onChange;
  }

  get(url: string | undefined): RemotePort | undefined {
    return url === undefined ? undefined : this.#ports.get(url);
  }

  readonly stateOf = (url: string): RemoteState => {
    const port = this.#ports.get(url);
    return { path: port && !port.fault ? port.path : undefined, fault: this.#failures.get(url) };
  };

  /** Connects the ports of these devices, and disconnects all others. Calls must not overlap. */
  async keep(specs: DeviceSpec[]): Promise<void> {
    const parts = specs.flatMap(({ parts }) => parts);
    const wanted = new Map(parts.flatMap(({ path, uart }) => (path && parsePortUrl(path) ? [[path, uart]] : [])));
    const unwanted = [...this.#ports].filter(([url]) => !wanted.has(url));
    for (const [url] of unwanted) this.#ports.delete(url);
    await Promise.all(unwanted.map(([, port]) => port.stop()));
    this.#failures.clear();
    for (const [url, uart] of wanted) {
      const port = this.#ports.get(url);
      if (port) port.uart = uart;
      else await this.#start(url, uart);
    }
  }

  async #start(url: string, uart: Uart): Promise<void> {
    const onChange = (): void => {
      const { fault } = this.#ports.get(url) ?? {};
      if (fault) this.#log.warn(`The port ${url} is not connected: ${fault}. Will keep trying.`);
      this.#onChange();
    };
    if (process.platform !== "linux") {
      this.#failures.set(url, "Ports on terminal servers need an agent on Linux.");
      return;
    }
    try {
      this.#ports.set(url, await (await import("./remote-port.ts")).RemotePort.start(url, uart, onChange));
    } catch (error) {
      reportUnless(error, isLibraryError, isProblem);
      this.#failures.set(url, `The agent cannot make a pty for ${url} (${messageOf(error)}). Give it /dev/ptmx.`);
    }
  }
}
