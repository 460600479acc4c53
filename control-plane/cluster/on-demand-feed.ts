import type { ErrorHandler } from "../requests/error-handler.ts";
import type { Hold } from "../storage/audience.ts";
import type { Database } from "../storage/database.ts";
import { ChangeFeed, type ChangeSubscriber } from "./change-feed.ts";

/** Long enough to outlast the pause between two long polls, or a dashboard's reload. */
const LINGER_MS = 10_000;

export interface OnDemandSubscriber extends Pick<ChangeSubscriber, "handlers" | "changes"> {
  /** Called each time that the stream has opened. `again` means that changes may have been missed after `ready`. */
  onOpen(again: boolean): void;
}

/** Changes that a server needs only while its clients follow them. */
export class OnDemandFeed {
  readonly #database: Database;
  readonly #subscriber: OnDemandSubscriber;
  readonly #handleError: ErrorHandler;
  #open: { feed: ChangeFeed; ready: Promise<void> } | undefined;
  readonly #holds = new Set<Hold>();
  #linger: NodeJS.Timeout | undefined;
  #stopped = false;

  constructor(database: Database, subscriber: OnDemandSubscriber, handleError: ErrorHandler) {
    this.#database = database;
    this.#subscriber = subscriber;
    this.#handleError = handleError;
  }

  readonly hold = (): Hold => {
    if (!this.#stopped) this.#open ??= this.#start();
    const hold: Hold = {
      ready: this.#open?.ready ?? Promise.resolve(),
      release: () => {
        if (!this.#holds.delete(hold) || this.#holds.size > 0) return;
        clearTimeout(this.#linger);
        this.#linger = setTimeout(() => this.#holds.size === 0 && this.#close(), LINGER_MS).unref();
      },
    };
    this.#holds.add(hold);
    return hold;
  };

  async stop(): Promise<void> {
    this.#stopped = true;
    await this.#close();
  }

  async #close(): Promise<void> {
    const feed = this.#open?.feed;
    this.#open = undefined;
    await feed?.stop();
  }

  #start(): { feed: ChangeFeed; ready: Promise<void> } {
    let onReady!: () => void;
    let opened = false;
    const ready = new Promise<void>((resolve) => (onReady = resolve));
    const catchUp = async (): Promise<void> => {
      this.#subscriber.onOpen(opened);
      opened = true;
      onReady();
    };
    const feed = new ChangeFeed(this.#database, { ...this.#subscriber, catchUp }, this.#handleError);
    void feed.follow();
    return { feed, ready };
  }
}
