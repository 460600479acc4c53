import { RESERVE } from "../../schemas/entities/work-constants.ts";
import type { GroupTerms } from "../model/work.ts";
import { doubtAbout, mayStayForLong, SUSPECT, UNCOMPARED } from "./device-choice.ts";
import { type Candidate, canFill } from "./group-candidates.ts";
import type { OpenTasks } from "./open-tasks.ts";
import type { RecentRuns } from "./recent-runs.ts";

/**
 * What `DeviceChoice` does for one device, for a group: uncompared devices come last, and a suspect fills no role that it
 * keeps failing, unless the group cannot do without it.
 */
export function preferTrusted(
  { tasks, recentRuns }: { tasks: OpenTasks; recentRuns: RecentRuns },
  { roles }: GroupTerms,
  sets: Candidate[][],
): Candidate[][] {
  const isFailing = ({ device }: Candidate): boolean => recentRuns.keepsFailing(device._id);
  if (!sets.some((set) => set.some(isFailing))) return sets;

  function rolesWith(doubt: number, candidate: Candidate): number {
    if (!isFailing(candidate)) return 0;
    const doubts = roles.map(
      ({ device_id, selector = "" }) => !device_id && doubtAbout(recentRuns, candidate.device._id, RESERVE, selector),
    );
    return doubts.reduce<number>((bits, each, role) => (each === doubt ? bits | (1 << role) : bits), 0);
  }
  function trusted(set: Candidate[]): Candidate[] {
    const narrowed = set.map((each) => ({ ...each, roles: each.roles & ~rolesWith(SUSPECT, each) }));
    const isLast = (each: Candidate): number => Number(rolesWith(UNCOMPARED, each) !== 0);
    return narrowed.filter((each) => each.roles !== 0).sort((one, other) => isLast(one) - isLast(other));
  }
  function comesFree({ device }: Candidate): boolean {
    const holder = tasks.holderOf(device._id);
    return !holder || !mayStayForLong(holder);
  }
  const preferred = sets.map(trusted).filter((set) => canFill(roles.length, set.filter(comesFree)));
  return preferred.length > 0 ? preferred : sets;
}
