// On a replica set, each write of an entity sets `writer` to "SERVER COUNTER AUDIENCE". MongoDB filters each server's change
// stream on that, so a server spends nothing on a change that it made, or that concerns only another.

export const EVERY_SERVER = "*";
/** Stands for the server in a bulk write, of which even that server learns only through its change stream. */
export const BULK = "bulk:";

/** The servers that must hear of a write. One that has subscribers to the fleet hears of the others too. */
export type Audience = typeof EVERY_SERVER | (string | undefined)[];

/** The counter makes the field part of every update that MongoDB reports. */
export function formatWriter(serverId: string, counter: number, audience: Audience): string {
  return `${serverId} ${counter} ${audience}`;
}

export function serverOfWriter(writer: string | undefined): string | undefined {
  return writer?.slice(0, writer.indexOf(" "));
}

/** Matches other servers' writes whose audience includes this one, or with `addressed` false, those whose does not. */
export function foreignWriter(serverId: string, addressed: boolean): RegExp {
  return new RegExp(`^(?!${serverId} )\\S+ \\d+ (?${addressed ? "=" : "!"}\\*|.*${serverId})`);
}

/** A change stream that stays open for as long as anything holds it. */
export interface Hold {
  /** Resolves once no later change can be missed without notice. */
  ready: Promise<void>;
  release(): void;
}
