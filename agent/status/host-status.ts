import { isDeepStrictEqual } from "node:util";
import type { HostProblem } from "../../schemas/entities/host-problem.ts";
import type { UpgradeReport } from "../../schemas/entities/upgrade.ts";
import { notifyAll } from "../../system/bugs.ts";

export interface HostDescription {
  config_digest?: string | undefined;
  problems: HostProblem[];
  upgrade?: UpgradeReport | undefined;
}

/** What the server is told of the host itself. Any part of the agent reports its problems here. */
export class HostStatus {
  /** Replaced at each change, and only then. */
  current: HostDescription = { problems: [] };
  readonly #listeners = new Set<() => void>();

  setConfigDigest(config_digest: string | undefined): void {
    this.#replace({ ...this.current, config_digest });
  }

  setUpgrade(upgrade: UpgradeReport | undefined): void {
    this.#replace({ ...this.current, upgrade });
  }

  /** Replaces any problem of the same kind. */
  report(problem: HostProblem): void {
    const problems = [...this.#problemsBut(problem.kind), problem];
    this.#replace({ ...this.current, problems: problems.sort((one, other) => one.kind.localeCompare(other.kind)) });
  }

  clear(kind: string): void {
    this.#replace({ ...this.current, problems: this.#problemsBut(kind) });
  }

  /** Returns a function that removes the listener. */
  onChange(listener: () => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  #problemsBut(kind: string): HostProblem[] {
    return this.current.problems.filter((problem) => problem.kind !== kind);
  }

  #replace(next: HostDescription): void {
    if (isDeepStrictEqual(next, this.current)) return;
    this.current = next;
    notifyAll(this.#listeners);
  }
}
