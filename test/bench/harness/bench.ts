import type { Sizes } from "../sizes.ts";
import type { Figure } from "./meter.ts";
import type { Mongod } from "./mongod.ts";
import type { Scope } from "./scope.ts";

/** A bound on Muster's figure divided by the other's, or on the figure itself where there is no other. */
export interface Target {
  atLeast?: number;
  atMost?: number;
  /** Compare CPU per operation, not the figure. */
  byCpu?: boolean;
}

export interface PeerResult {
  name: string;
  figure: Figure;
}

export interface Comparison extends Target {
  /** Undefined where the peer was skipped, and left out where the target is absolute. */
  with?: PeerResult | undefined;
}

export interface Row {
  work: string;
  figure: Figure;
  comparisons: Comparison[];
}

export interface Peer {
  name: string;
  /** If it is not installed, the command that installs it. */
  missing?(bench: Bench): string | undefined;
  run(bench: Bench, scope: Scope): Promise<Figure>;
}

/** What a scenario is given. */
export interface Bench {
  sizes: Sizes;
  mongod: Mongod;
  profileDir: string | undefined;
  /** The command's entry, in the build that is being timed. */
  main: string;
  /** Another checkout, which has been built. */
  against: string | undefined;
  /** Made once for all the scenarios of a group, and ended after the last of them. */
  shared<T>(key: string, make: (scope: Scope) => Promise<T>): Promise<T>;
  /** Undefined if the peer is skipped or fails, which is reported and spoils no figure of Muster's. */
  peer(peer: Peer): Promise<PeerResult | undefined>;
  report(work: string, figure: Figure, ...comparisons: Comparison[]): void;
}

/** Throws if a check fails. Whatever it starts in `scope` is ended for it. */
export type Scenario = (bench: Bench, scope: Scope) => Promise<void>;
