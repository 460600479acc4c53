import { readdir, readFile, rm } from "node:fs/promises";
import { join } from "node:path";
import type { Logger } from "pino";
import { z } from "zod";
import { messageOf } from "../../schemas/errors.ts";
import { ignoring, isSyntaxError, isSystemError, reportUnless } from "../../system/bugs.ts";
import { writeDurably } from "../../system/durable-file.ts";

const NAME = "last-good-config.json";
const FORMAT = 1;
const RETRY_MS = 2000;

const savedConfig = z.object({ format: z.literal(FORMAT), path: z.string(), text: z.string() });

/** A config's text, and the absolute path that it was read from. */
export type ConfigCopy = Omit<z.infer<typeof savedConfig>, "format">;

/** The private copy, in the state folder, of the config that last loaded. The caller holds that folder's lock. */
export class LastGoodConfig {
  readonly #stateDir: string;
  readonly #log: Logger;
  #writes: Promise<void> = Promise.resolve();
  #retry: NodeJS.Timeout | undefined;

  constructor(stateDir: string, log: Logger) {
    this.#stateDir = stateDir;
    this.#log = log;
  }

  /** Undefined if there is none, or it is damaged. */
  async read(): Promise<ConfigCopy | undefined> {
    const text = readFile(join(this.#stateDir, NAME), "utf8");
    return savedConfig.safeParse(await text.then(JSON.parse).catch(ignoring(isSystemError, isSyntaxError))).data;
  }

  /** Replaces the copy, or removes it. Never rejects: on a full disk the old copy stays, until there is room. */
  keep(copy: ConfigCopy | undefined, retrying = false): Promise<void> {
    this.#writes = this.#writes.then(async () => {
      clearTimeout(this.#retry);
      try {
        await this.#write(copy);
      } catch (error) {
        reportUnless(error, isSystemError);
        if (!retrying) this.#log.warn(`The config's copy is not saved yet; will try again. ${messageOf(error)}`);
        const failed = this.#writes;
        this.#retry = setTimeout(() => failed === this.#writes && this.keep(copy, true), RETRY_MS).unref();
      }
    });
    return this.#writes;
  }

  async stop(): Promise<void> {
    await this.#writes;
    clearTimeout(this.#retry);
  }

  async #write(copy: ConfigCopy | undefined): Promise<void> {
    // A kill during an earlier write leaves its draft.
    const unwanted = (await readdir(this.#stateDir)).filter((name) => name.startsWith(copy ? `${NAME}.` : NAME));
    for (const name of unwanted) await rm(join(this.#stateDir, name), { force: true });
    const saved = await this.read();
    if (!copy || (saved?.path === copy.path && saved.text === copy.text)) return;
    await writeDurably(join(this.#stateDir, NAME), JSON.stringify({ format: FORMAT, ...copy }));
  }
}
