import type { Logger } from "pino";
import { type UpgradeRequest, upgradeRequest } from "../../schemas/entities/upgrade.ts";
import { isProblem, isSystemError, reportUnless } from "../../system/bugs.ts";
import { diskOf } from "../../system/disk-size.ts";
import type { Installation } from "../../system/releases/installation.ts";
import { tryIgnoring } from "../../system/try.ts";
import { version } from "../../system/version.ts";
import type { ConnectedServer } from "../connection/dialer.ts";
import type { Devices } from "../devices/index.ts";
import type { IdentityStore } from "../identity/store.ts";
import type { HostStatus } from "../status/host-status.ts";
import type { Work } from "../tasks/index.ts";
import { DOWNLOAD_MS } from "./download.ts";
import { failureFile, readyFile, requestFile, type UpgradeFailure, withdrawalOf } from "./exchange.ts";
import { pinnedServer } from "./pinned-server.ts";

const POLL_MS = 1000;
/** An agent on trial must outlive its first heartbeat. */
const POLLS_ONLINE = 3;
/** About twice what a release takes. */
const NEEDED_MIB = 64;
const PIN_CHECK_MS = 10 * 60_000;

/** For an agent that the install line installed. */
export interface Upgradable {
  installation: Installation;
  /** Has `muster agent upgrade --requested` run, unless it is running. */
  startUpgrader(): void;
  /** Another release is to run, and this agent's work has ended. */
  onReplaced(): void;
}

interface FollowerOptions {
  upgradable: Upgradable | undefined;
  store: IdentityStore;
  devices: Devices;
  work: Work;
  status: HostStatus;
  log: Logger;
}

/** The agent's part in its upgrade. It passes the server's request on, and takes no work while releases change. */
export class UpgradeFollower {
  readonly #options: FollowerOptions;
  readonly #timer: NodeJS.Timeout | undefined;
  readonly #stopListening: () => void;
  #server: ConnectedServer | undefined;
  #pollsOnline = 0;
  #request: { id: string; since: number } | undefined;
  #failure: UpgradeFailure | undefined;
  /** What the last heartbeat's reply asked for. Undefined until there has been one. */
  #asked: { id: string | undefined } | undefined;
  #pinChecked: { fingerprint: string; at: number } | undefined;
  /** Set while the gate is closed. */
  #pause: { idle: boolean } | undefined;

  constructor(options: FollowerOptions) {
    this.#options = options;
    this.#stopListening = options.devices.onChange(() => this.#report());
    this.#timer = options.upgradable && setInterval(() => this.#poll(), POLL_MS).unref();
    this.#poll();
  }

  synced(server: ConnectedServer): void {
    if (server === this.#server) return;
    this.#server = server;
    server.events.on("upgrade", (asked) => {
      const request = asked && upgradeRequest.safeParse(asked).data;
      this.#asked = { id: request?.id };
      if (request) this.#onRequest(request, server.url);
      else
        tryIgnoring(
          (error) => isSystemError(error) || isProblem(error),
          () => this.#checkPin(),
        );
    });
  }

  stop(): void {
    clearInterval(this.#timer);
    this.#stopListening();
  }

  get #allowed(): boolean {
    return this.#options.devices.config().remote_upgrade === true;
  }

  #report(): void {
    const { upgradable, status } = this.#options;
    const installation = upgradable?.installation;
    // Asking for `current` tells an agent that has just been rejected from one that has just passed.
    const unproven = this.#pause && installation?.versionAt("current") !== version;
    status.setUpgrade(unproven ? undefined : { allowed: this.#allowed, failure: this.#failure });
  }

  #poll(): void {
    const { upgradable } = this.#options;
    this.#pollsOnline = this.#server?.connection.open ? this.#pollsOnline + 1 : 0;
    try {
      if (upgradable) this.#follow(upgradable);
      this.#report();
    } catch (error) {
      // On a full disk the upgrade waits, or its trial runs out.
      reportUnless(error, isSystemError);
    }
  }

  #follow({ installation, startUpgrader, onReplaced }: Upgradable): void {
    const [next, trial, active] = [
      installation.versionAt("next"),
      installation.versionAt("trial"),
      installation.active,
    ];
    const replaced = active !== undefined && active !== version;
    this.#pauseFor(next ?? trial ?? (replaced || installation.versionAt("rejected") ? active : undefined));
    if (replaced) return void (this.#pause?.idle && onReplaced());
    if (next) startUpgrader();
    const passed = trial ? this.#pollsOnline >= POLLS_ONLINE && "trial" : this.#pause?.idle && "next";
    const answer = (next && this.#withdrawal(installation)) || (passed && installation.stampOf(passed));
    const ready = readyFile(this.#options.store.stateDir);
    if (answer && ready.read() !== answer) ready.write(answer);
  }

  /** Defined if `next` came of a request that the server no longer makes. */
  #withdrawal(installation: Installation): string | undefined {
    const taken = failureFile(installation).read();
    if (!this.#asked || !taken?.stamp || taken.stamp !== installation.stampOf("next")) return undefined;
    return taken.id === this.#asked.id ? undefined : withdrawalOf(taken.stamp);
  }

  /** While root's pin names a CA that has been replaced, that CA's key could choose what root runs. The upgrader moves it. */
  #checkPin(): void {
    const { upgradable, store } = this.#options;
    const [{ fingerprint }, last, at] = [store.current.server, this.#pinChecked, performance.now()];
    if (!upgradable || (last?.fingerprint === fingerprint && at - last.at < PIN_CHECK_MS)) return;
    this.#pinChecked = { fingerprint, at };
    if ((pinnedServer(upgradable.installation)?.fingerprint ?? fingerprint) === fingerprint) return;
    requestFile(store.stateDir).clear();
    upgradable.startUpgrader();
  }

  #pauseFor(coming: string | undefined): void {
    const { work, status, log } = this.#options;
    if (!coming) {
      this.#pause = undefined;
      work.gate.open();
      status.clear("upgrade");
      return;
    }
    status.report({ kind: "upgrade", message: `Its agent is changing to version ${coming}.`, blocks_work: true });
    if (this.#pause) return;
    log.info(`This host takes no new work until the change to version ${coming} has ended.`);
    const pause = { idle: false };
    this.#pause = pause;
    work.gate.close();
    void work.idle().then(() => (pause.idle = true));
  }

  /** The server repeats a request with each heartbeat, so an upgrader that was killed is started again. */
  #onRequest(request: UpgradeRequest, url: string): void {
    const { id } = request;
    if (!this.#allowed || request.version === version || this.#failure?.id === id) return;
    const message = this.#forward(request, url);
    if (!message) return;
    this.#options.log.error(`The upgrade to ${request.version} failed. ${message}`);
    this.#failure = { id, message };
    this.#poll();
  }

  /** Returns why the upgrade has failed, if it has. */
  #forward(request: UpgradeRequest, url: string): string | undefined {
    const { upgradable, store } = this.#options;
    if (!upgradable)
      return "The install line did not install this agent for the user that runs it. Run the line from `muster installer --agent`.";
    const { installation } = upgradable;
    const failure = failureFile(installation).read();
    if (installation.upgrading || installation.active !== version) return undefined;
    if (failure?.id === request.id) return failure.message;
    if (this.#request?.id !== request.id) {
      // Only at first, since the download itself takes space.
      const full = (diskOf(installation.home)?.freeBytes ?? Infinity) < NEEDED_MIB * 2 ** 20;
      if (full) return `The disk that holds the agent has less than ${NEEDED_MIB} MiB free. Free some space there.`;
      this.#request = { id: request.id, since: performance.now() };
    }
    if (performance.now() - this.#request.since > DOWNLOAD_MS + 60_000) {
      return "Nothing took the request up. On the host, see: journalctl --unit muster-agent-upgrade";
    }
    const forwarded = { ...request, url, fingerprint: store.current.server.fingerprint };
    const written = tryIgnoring(isSystemError, () => requestFile(store.stateDir).write(forwarded) ?? true);
    if (!written) return "The agent cannot write to its state folder. Free some space there.";
    upgradable.startUpgrader();
    return undefined;
  }
}
