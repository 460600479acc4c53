import { createHash } from "node:crypto";
import { resolve } from "node:path";
import type { Logger } from "pino";
import { messageOf } from "../../schemas/errors.ts";
import { isProblem, reportUnless } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";
import type { HostStatus } from "../status/host-status.ts";
import { ConfigProblem, summaryOf } from "./config-problem.ts";
import { fileStamp } from "./file-stamp.ts";
import { LastGoodConfig } from "./last-good.ts";
import { loadConfig, parseConfig, readConfigText } from "./load.ts";
import type { AgentConfig } from "./schema.ts";

export interface ConfigSourceOptions {
  stateDir: string;
  configFile?: string | undefined;
  status: HostStatus;
  log: Logger;
}

/** A running agent's config: the file while that is good, and otherwise what it last held that was. */
export class ConfigSource {
  readonly file: string | undefined;
  readonly #status: HostStatus;
  readonly #log: Logger;
  readonly #lastGood: LastGoodConfig;
  /** The stamp that the file had just before it was last read. */
  #stamp = "";

  constructor({ stateDir, configFile, status, log }: ConfigSourceOptions) {
    this.file = configFile;
    this.#status = status;
    this.#log = log;
    this.#lastGood = new LastGoodConfig(stateDir, log);
  }

  /** The config to start with. Rejects with a Problem if the file is bad, unless the last start read a good one there. */
  async load(): Promise<AgentConfig> {
    const { file } = this;
    if (file === undefined) return this.#lastGood.keep(undefined).then(() => loadConfig(undefined));
    const saved = await this.#lastGood.read();
    const fallback = saved?.path === resolve(file) ? saved.text : undefined;
    this.#stamp = fileStamp(file);
    try {
      return await this.#accept(file, await readConfigText(file), { mayBeEmpty: !fallback });
    } catch (error) {
      // An upgrade may have made the copy invalid too.
      const config = fallback !== undefined && tryIgnoring(isProblem, () => parseConfig(file, fallback));
      if (!config || !isProblem(error)) throw error;
      this.#status.setConfigDigest(digestOf(fallback));
      this.#flag(error, "The config cannot be loaded, so the agent starts from the last good one.");
      return config;
    }
  }

  /** The new config, if the file has changed and is good. */
  async reload(): Promise<AgentConfig | undefined> {
    const { file } = this;
    const stamp = fileStamp(file);
    if (file === undefined || stamp === this.#stamp) return undefined;
    this.#stamp = stamp;
    try {
      const text = await readConfigText(file);
      // A file that changed while it was being read is read again at the next poll.
      if (fileStamp(file) !== stamp) return undefined;
      const config = await this.#accept(file, text, { mayBeEmpty: false });
      this.#log.info(`Reloaded ${file}.`);
      return config;
    } catch (error) {
      reportUnless(error, isProblem);
      this.#flag(error, "The config was not reloaded, and the previous one stays in force.");
      return undefined;
    }
  }

  stop(): Promise<void> {
    return this.#lastGood.stop();
  }

  /** The copy is saved before the config takes effect, so that a kill cannot bring back what the file has withdrawn. */
  async #accept(file: string, text: string, { mayBeEmpty }: { mayBeEmpty: boolean }): Promise<AgentConfig> {
    if (!text && !mayBeEmpty) throw new ConfigProblem(`${file} is empty, as if only half saved.`, "The file is empty.");
    const config = parseConfig(file, text);
    await this.#lastGood.keep({ path: resolve(file), text });
    this.#status.setConfigDigest(digestOf(text));
    this.#status.clear("config");
    return config;
  }

  #flag(error: unknown, effect: string): void {
    this.#status.report({ kind: "config", message: summaryOf(error), blocks_work: false });
    this.#log.error(`${effect} ${messageOf(error)}`);
  }
}

function digestOf(text: string): string {
  return createHash("sha256").update(text).digest("hex");
}
