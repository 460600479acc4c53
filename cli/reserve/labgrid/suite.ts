import { existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join, resolve } from "node:path";
import type { Controller, Reservation, ServeOptions } from "../../../client/index.ts";
import { POWER } from "../../../schemas/entities/power.ts";
import { messageOf, Problem } from "../../../schemas/errors.ts";
import { shellWord } from "../../../schemas/text.ts";
import { isSystemError } from "../../../system/bugs.ts";
import { tryIgnoring } from "../../../system/try.ts";
import { UsageProblem } from "../../exit-codes.ts";
import { musterCommand } from "../../self-invocation.ts";
import { membersOf } from "../roles.ts";
import { type Access, Environment } from "./environment.ts";

const OPTION = "--(?:lg-env|env-config)";
const OPTION_IN_TEXT = new RegExp(String.raw`^[^#;\n]*${OPTION}[=\s"',]+([^\s"',\]]+)`, "m");
const PYTEST_CONFIGS = ["pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg"];

function upwardsFrom(path: string): string[] {
  return dirname(path) === path ? [path] : [path, ...upwardsFrom(dirname(path))];
}

/** The file that `--lg-env` names in the options that pytest adds, from its variable or a config above the tests. */
function fileInAddedOptions(args: string[]): string | undefined {
  const paths = [...args.map((arg) => arg.replace(/::.*/s, "")).filter((arg) => existsSync(arg)), "."];
  const configs = paths
    .flatMap((path) => upwardsFrom(resolve(path)))
    .flatMap((folder) => PYTEST_CONFIGS.map((name) => join(folder, name)))
    .map((path) => tryIgnoring(isSystemError, () => readFileSync(path, "utf8")));
  return OPTION_IN_TEXT.exec([process.env.PYTEST_ADDOPTS, ...configs].join("\n"))?.[1];
}

/** Takes `--lg-env FILE` out of the command, since it would override the generated file. */
function withoutOption(given: string[]): { command: string[]; file?: string } {
  const at = given.findIndex((word) => new RegExp(`^${OPTION}(=|$)`).test(word));
  if (at < 0) return { command: given };
  const joined = /=(.*)/s.exec(given[at] as string)?.[1];
  const rest = withoutOption(given.slice(at + (joined === undefined ? 2 : 1)));
  return { command: [...given.slice(0, at), ...rest.command], file: rest.file ?? joined ?? given[at + 1] };
}

async function accessTo(controller: Controller, member: Reservation, options: ServeOptions): Promise<Access> {
  const device_id = member.info.device_id as string;
  const { driver, actions, services = [] } = await controller.request("devices/get", { device_id });
  const power = (command: string): string => `${musterCommand()} power ${command} ${member.id}`;
  return {
    services,
    power: actions.includes(POWER)
      ? { cmd_on: power("on"), cmd_off: power("off"), cmd_cycle: power("cycle"), cmd_get: power("status") }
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
  readonly command: string[];
  readonly #file: string | undefined;
  readonly #environment: Environment;
  #generated: string | undefined;

  /** The file is looked for as labgrid's pytest plugin does: in the command, in pytest's options, and in LG_ENV. */
  constructor(given: string[], roles: string[] | undefined) {
    const { command, file } = withoutOption(given);
    if (command.length === 0) throw new UsageProblem("--labgrid needs a command, as in: --labgrid -- pytest");
    if (command.some((word) => OPTION_IN_TEXT.test(word)))
      throw new UsageProblem("--lg-env inside a script would bypass the reservation. Set LG_ENV to that file instead.");
    this.command = command;
    this.#file = file ?? fileInAddedOptions(command.slice(1)) ?? (process.env.LG_ENV || undefined);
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

  /** Writes an environment that leads to the reserved devices, and returns the variables that name it. */
  async connect(controller: Controller, reservation: Reservation, options: ServeOptions): Promise<NodeJS.ProcessEnv> {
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
    // These options override those of pytest's config, which LG_ENV does not.
    return { LG_ENV: path, PYTEST_ADDOPTS: `${process.env.PYTEST_ADDOPTS ?? ""} --lg-env=${shellWord(path)}` };
  }

  cleanUp(): void {
    if (this.#generated) rmSync(this.#generated, { force: true });
  }

  #targetOf(role: string | undefined): string {
    const [only, ...others] = this.#environment.targets;
    return role ?? (only && others.length === 0 ? only : "main");
  }
}
