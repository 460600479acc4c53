import { existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join, resolve } from "node:path";
import type { Controller, Reservation, ServeOptions } from "../../../client/index.ts";
import { POWER } from "../../../schemas/entities/power.ts";
import { messageOf, Problem } from "../../../schemas/errors.ts";
import { shellWord } from "../../../schemas/text.ts";
import { UsageProblem } from "../../exit-codes.ts";
import { musterCommand } from "../../self-invocation.ts";
import { membersOf } from "../roles.ts";
import { type Access, Environment } from "./environment.ts";

const OPTION = "--lg-env";
const OPTION_IN_TEXT = /^[^#;\n]*--lg-env[=\s"',]+([^\s"',\]]+)/m;
const PYTEST_CONFIGS = ["pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg"];

/** The file that `--lg-env` names in the options that pytest adds to its command line. */
function fileInAddedOptions(): string | undefined {
  const configs = PYTEST_CONFIGS.filter((name) => existsSync(name)).map((name) => readFileSync(name, "utf8"));
  return OPTION_IN_TEXT.exec([process.env.PYTEST_ADDOPTS, ...configs].join("\n"))?.[1];
}

async function accessTo(controller: Controller, member: Reservation, options: ServeOptions): Promise<Access> {
  const device_id = member.info.device_id as string;
  const { driver, actions, services = [] } = await controller.request("devices/get", { device_id });
  const power = (command: string): string => `${musterCommand()} power ${command} ${member.id}`;
  return {
    services,
    power: actions.includes(POWER)
      ? { cmd_on: power("on"), cmd_off: power("off"), cmd_cycle: power("cycle") }
      : undefined,
    async serial(port = options.port) {
      if (driver.type === "none") return undefined;
      // labgrid sets the rate when it connects, so it is given the one that is in force.
      const serial = await member.console({ port, replay: false });
      const { settings } = await serial.status().finally(() => serial.destroy());
      const { hostname, port: served } = new URL((await member.serve("rfc2217://", { ...options, port })).url);
      return { host: hostname, port: Number(served), speed: settings.baud };
    },
    async forward(service) {
      const { url, port } = await member.forward(service, { share: options.share, onNotice: options.onNotice });
      return { address: new URL(url).hostname, port };
    },
  };
}

/** A command that runs a labgrid suite, and the suite's own environment file if it has one. */
export class LabgridSuite {
  readonly #command: string[];
  /** Which word of the command names that file, or -1. */
  readonly #word: number;
  readonly #fileInOptions = fileInAddedOptions();
  readonly #file: string | undefined;
  readonly #environment: Environment;
  #generated: string | undefined;

  /** The file is looked for as labgrid's pytest plugin does: in the command, in pytest's options, and in LG_ENV. */
  constructor(command: string[], roles: string[] | undefined) {
    if (command.length === 0) throw new UsageProblem("--labgrid needs a command, as in: --labgrid -- pytest");
    this.#command = command;
    this.#word = command.findLastIndex((word, at) => word.startsWith(`${OPTION}=`) || command[at - 1] === OPTION);
    if (this.#word < 0 && command.some((word) => word.includes(OPTION)))
      throw new UsageProblem(
        `${OPTION} inside a script would bypass the reservation. Set LG_ENV to that file instead.`,
      );
    this.#file =
      command[this.#word]?.replace(`${OPTION}=`, "") ?? this.#fileInOptions ?? (process.env.LG_ENV || undefined);
    try {
      this.#environment = new Environment(this.#file && readFileSync(this.#file, "utf8"));
    } catch (error) {
      throw new UsageProblem(`Cannot read labgrid's environment ${this.#file}: ${messageOf(error)}`);
    }
    const { targets } = this.#environment;
    const missing = (roles ?? [this.#targetOf(undefined)]).find((name) => !targets.includes(name));
    if (this.#file && missing)
      throw new UsageProblem(
        `${this.#file} has no target ${missing}. Give --as TARGET:SELECTOR for those that it has: ${targets.join(", ") || "none"}.`,
      );
  }

  /** Writes an environment that leads to the reserved devices, and returns how to run the suite with it. */
  async connect(
    controller: Controller,
    reservation: Reservation,
    options: ServeOptions,
  ): Promise<{ command: string[]; variables: NodeJS.ProcessEnv }> {
    for (const [role, member] of membersOf(reservation))
      await this.#environment.connect(this.#targetOf(role), await accessTo(controller, member, options));
    // labgrid resolves imports, images and keys against the file's folder.
    const path = join(this.#file ? dirname(resolve(this.#file)) : tmpdir(), `.muster-${reservation.id}.yaml`);
    try {
      writeFileSync(path, String(this.#environment), { flag: "wx", mode: 0o600 });
    } catch (error) {
      throw new Problem(`Cannot write labgrid's environment (${messageOf(error)}). Its folder must be writable.`);
    }
    this.#generated = path;
    const added = `${process.env.PYTEST_ADDOPTS ?? ""} ${shellWord(`${OPTION}=${path}`)}`;
    return {
      command: this.#command.map((word, at) =>
        at === this.#word ? `${word.startsWith(`${OPTION}=`) ? `${OPTION}=` : ""}${path}` : word,
      ),
      variables: { LG_ENV: path, ...(this.#fileInOptions && { PYTEST_ADDOPTS: added }) },
    };
  }

  cleanUp(): void {
    if (this.#generated) rmSync(this.#generated, { force: true });
  }

  #targetOf(role: string | undefined): string {
    const [only, ...others] = this.#environment.targets;
    return role ?? (only && others.length === 0 ? only : "main");
  }
}
