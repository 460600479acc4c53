import { stat } from "node:fs/promises";
import { StringDecoder } from "node:string_decoder";
import { outputsOf } from "../../../client/files/outputs.ts";
import type { Controller, LocalPort, Output, Reservation } from "../../../client/index.ts";
import { messageOf, Problem } from "../../../schemas/errors.ts";
import { limits } from "../../../schemas/limits.ts";
import { unlessAborted, within } from "../../../system/async.ts";
import { isProblem } from "../../../system/bugs.ts";
import { checkFlag, LAB_FAULT_EXIT_CODE, UsageProblem } from "../../exit-codes.ts";
import { awaitDownload, describeFailure, exitCodeOf, isRejection, REJECTED_EXIT_CODE } from "../../run/outcome.ts";
import { requireService } from "../forward.ts";
import { type DeviceRequest, endOf, type RequestTo, Unexpected } from "./requests.ts";
import { ANSWER_MS, SessionConsole } from "./session-console.ts";

/** Carries out a session's requests for one device, and tells the lab's faults from the board's. */
export class SessionDevice {
  readonly #controller: Controller;
  readonly #reservation: Reservation;
  readonly #uart: string | undefined;
  readonly #console = new SessionConsole();
  readonly #services = new Map<string, LocalPort>();
  readonly #onNotice = (message: string): void => this.#console.remark(message);
  #served: LocalPort | undefined;

  constructor(controller: Controller, reservation: Reservation, uart: string | undefined) {
    this.#controller = controller;
    this.#reservation = reservation;
    this.#uart = uart;
  }

  /** Resolves with the device's description. */
  async open(): Promise<object> {
    const { id, info } = this.#reservation;
    const [{ device_id, name, host_id, labels }] = await Promise.all([
      this.#controller.request("devices/get", { device_id: info.device_id as string }, { retryMs: ANSWER_MS }),
      this.#console.open(this.#reservation, this.#uart),
    ]);
    return { device_id, name, host_id, labels, reservation: id };
  }

  async handle(request: DeviceRequest, signal: AbortSignal): Promise<unknown> {
    switch (request.do) {
      case "run":
        return this.#run(request, signal);
      case "power":
        this.#console.remark(`Power ${request.command}.`);
        return this.#reservation.power(request.command, { signal });
      case "write":
        return this.#write(Buffer.from(request.base64, "base64"), signal);
      case "expect":
        return this.#expect(request, signal);
      case "service":
        return this.#service(request.name);
      case "serial":
        return this.#serial();
      case "console":
        return this.#console.text();
      case "clear":
        return this.#console.clear();
      case "check":
        return this.#requireLab(performance.now());
    }
  }

  async #run({ action, params, files, out, timeout_ms }: RequestTo<"run">, signal: AbortSignal): Promise<object> {
    for (const [name, path] of Object.entries(files)) {
      const found = await checkFlag(`The file ${name}`, () => stat(path));
      if (!found.isFile()) throw new UsageProblem(`The file ${name}: ${path} is not a file.`);
    }
    const log = { stdout: "", stderr: "" };
    const decoders = { stdout: new StringDecoder(), stderr: new StringDecoder() };
    function onOutput({ stream, data }: Output): void {
      const name = stream === "stdout" ? stream : "stderr";
      log[name] = (log[name] + decoders[name].write(data)).slice(-limits.logTailBytes);
    }
    this.#console.remark(`Running ${action}.`);
    const job = { action, params, files, timeout_ms, require_match: true };
    const task = await this.#reservation.run(job, { signal, onOutput }).catch((error: unknown) => {
      if (isRejection(error)) return error;
      throw error;
    });
    if (isRejection(task)) return { task_id: null, exit_code: REJECTED_EXIT_CODE, message: task.message, ...log };
    if (out !== undefined && outputsOf(task).length > 0)
      await awaitDownload(task, this.#controller.download(task, out, { signal }));
    const message = `${action} (${task.task_id}) ${task.state}. ${describeFailure(task)}`.trim();
    const exit_code = exitCodeOf(task);
    if (exit_code === LAB_FAULT_EXIT_CODE || task.state === "cancelled")
      throw new Problem(`${message}\n${log.stderr.slice(-2000)}`.trim());
    return { task_id: task.task_id, exit_code, message, ...log, output: task.attempts.at(-1)?.output };
  }

  /** Input for an absent port is held, so this waits only while much is unsent. */
  async #write(data: Buffer, signal: AbortSignal): Promise<void> {
    const { serial } = this.#console;
    let taken = false;
    const writing = new Promise<void>((resolve) => {
      taken = serial.write(data, () => resolve());
    });
    if (taken) return;
    while (!(await unlessAborted(within(ANSWER_MS, writing), signal))) await this.#requirePort();
  }

  async #expect({ pattern, regex_flags, timeout_ms }: RequestTo<"expect">, signal: AbortSignal): Promise<object> {
    const wanted =
      regex_flags === undefined ? pattern : await checkFlag("The pattern", () => new RegExp(pattern, regex_flags));
    const { serial } = this.#console;
    const began = performance.now();
    try {
      const match = await serial.expect(wanted, { timeoutMs: timeout_ms, signal });
      return { groups: [...match], named: match.groups ?? {}, before: match.input.slice(0, match.index) };
    } catch (error) {
      if (!isProblem(error) || signal.aborted) throw error;
      await this.#requireLab(began);
      await this.#requirePort();
      throw new Unexpected([messageOf(error), this.#console.portFault].filter(Boolean).join(" "));
    }
  }

  async #service(name: string): Promise<object> {
    if (!this.#services.has(name)) {
      await requireService(this.#controller, this.#reservation.id, name);
      this.#services.set(name, await this.#reservation.forward(name, { onNotice: this.#onNotice }));
    }
    const { hostname, port } = new URL((this.#services.get(name) as LocalPort).url);
    return { host: hostname, port: Number(port) };
  }

  /** An RFC 2217 client sets every setting when it connects, so it needs those that are in force. */
  async #serial(): Promise<object> {
    const status = this.#console.serial.status();
    if (!(await within(ANSWER_MS, status))) throw new Problem(this.#console.portFault ?? "Its host does not answer.");
    this.#served ??= await this.#reservation.serve("rfc2217://", { port: this.#uart, onNotice: this.#onNotice });
    return { url: this.#served.url, ...(await status).settings };
  }

  /** Rejects if the device is no longer held, or its host has been out of reach at some time after `since`. */
  async #requireLab(since: number): Promise<void> {
    const asking = this.#controller.request("reservations/get", { task_id: this.#reservation.id });
    if (!(await within(ANSWER_MS, asking))) throw new Problem("The server does not answer.");
    const info = await asking;
    if (info.state !== "held") throw endOf(info);
    await this.#console.requireHost(since);
  }

  /** As for an action, a missing port is the lab's fault, unless the board is switched off or is booting after that. */
  async #requirePort(): Promise<void> {
    const { portFault } = this.#console;
    if (!portFault) return;
    const device_id = this.#reservation.info.device_id as string;
    const { driver } = await this.#controller.request("devices/get", { device_id });
    if (!driver.metadata?.power) throw new Problem(`Its serial port is missing. ${portFault}`);
  }
}
