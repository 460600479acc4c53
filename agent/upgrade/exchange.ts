// The files through which an agent and the program that upgrades it talk. In a service that program is root, so it
// only reads the state folder, and trusts nothing there.
import { closeSync, constants, openSync, readSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import { upgradeReport, upgradeRequest } from "../../schemas/entities/upgrade.ts";
import { isSyntaxError, isSystemError } from "../../system/bugs.ts";
import type { Installation } from "../../system/releases/installation.ts";
import { tryIgnoring } from "../../system/try.ts";

const MAX_BYTES = 4096;

class JsonFile<T> {
  readonly #path: string;
  readonly #schema: z.ZodType<T>;

  constructor(path: string, schema: z.ZodType<T>) {
    this.#path = path;
    this.#schema = schema;
  }

  /** Undefined unless it is whole and valid. A link or a pipe in its place leads nowhere. */
  read(): T | undefined {
    const content = tryIgnoring(
      (error) => isSystemError(error) || isSyntaxError(error),
      () => {
        const descriptor = openSync(this.#path, constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
        try {
          const buffer = Buffer.alloc(MAX_BYTES);
          return JSON.parse(buffer.toString("utf8", 0, readSync(descriptor, buffer)));
        } finally {
          closeSync(descriptor);
        }
      },
    );
    return this.#schema.safeParse(content).data;
  }

  write(content: T): void {
    writeFileSync(this.#path, JSON.stringify(content));
  }

  clear(): void {
    writeFileSync(this.#path, "");
  }
}

/** With the address of the server that asked, which has the release, and the CA that the agent knows it by. */
const forwardedRequest = upgradeRequest.extend({
  url: z.url({ protocol: /^(mqtts|wss|https)$/ }),
  fingerprint: z.string().regex(/^[0-9a-f]{64}$/),
});

/** With the stamp of the `next` that it led to. */
const takenRequest = upgradeReport.shape.failure.unwrap().extend({ stamp: z.string().optional() });

export type ForwardedRequest = z.infer<typeof forwardedRequest>;
export type UpgradeFailure = NonNullable<z.infer<typeof upgradeReport>["failure"]>;

/** From the agent: what the server asks for. In a service, any write to it starts the upgrader. */
export function requestFile(stateDir: string): JsonFile<ForwardedRequest> {
  return new JsonFile(join(stateDir, "upgrade-request.json"), forwardedRequest);
}

export const withdrawalOf = (stamp: string): string => `withdrawn ${stamp}`;

/**
 * From the agent: the stamp of `next` once its work has ended, or of `trial` once it is online. Or the withdrawal of a
 * `next` that the server no longer asks for.
 */
export function readyFile(stateDir: string): JsonFile<string> {
  return new JsonFile(join(stateDir, "upgrade-ready.json"), z.string());
}

/** To the agent: the last request that was taken up, and why it failed if it ends with the old version running. */
export function failureFile({ home }: Installation): JsonFile<z.infer<typeof takenRequest>> {
  return new JsonFile(join(home, "last-request.json"), takenRequest);
}
