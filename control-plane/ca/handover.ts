import type { ResultOf, ValidRequest } from "../../schemas/operations/index.ts";
import type { HostActor } from "../hosts/actor.ts";
import { reportUnlessOutage } from "../storage/outages.ts";
import type { Authorities } from "./authorities.ts";
import type { CaHolders } from "./holders.ts";

type Heartbeat = ValidRequest<"host", "heartbeat">;
type Reply = ResultOf<"host", "heartbeat">;

interface ConnectionState {
  /** The oldest CA at its first heartbeat. An agent that names none is connected under that. */
  connectedUnder: string;
  reported?: string;
  stored?: string | null;
  storing?: boolean;
}

/** A handler for heartbeats that also notes which CA each host holds, and gives the newest to one that lacks it. */
export function heartbeatWithCa(
  authorities: Authorities,
  holders: CaHolders,
): (request: Heartbeat, actor: HostActor) => Reply | Promise<Reply> {
  const states = new WeakMap<HostActor, ConnectionState>();

  /** No heartbeat waits for this. After a failure, the next one tries again. */
  function store(hostId: string, state: ConnectionState): void {
    const { newest } = authorities;
    const fingerprint = state.reported ?? (state.connectedUnder === newest.fingerprint ? newest.fingerprint : null);
    if (state.storing || state.stored === fingerprint) return;
    state.storing = true;
    holders
      .record(hostId, fingerprint)
      .then(() => (state.stored = fingerprint), reportUnlessOutage)
      .finally(() => (state.storing = false));
  }

  return (request, actor) => {
    const state = states.get(actor) ?? { connectedUnder: authorities.oldest.fingerprint };
    states.set(actor, state);
    state.reported = request.ca ?? state.reported;
    const reply = actor.heartbeat(request);
    if (!authorities.rotation) return reply;
    store(actor.host._id, state);
    const { newest, oldest } = authorities;
    if (state.reported === newest.fingerprint) return reply;
    if (state.reported) return Promise.resolve(reply).then((fields) => ({ ...fields, ca: newest.certificate }));
    // It could open no connection for files or consoles, and so would fail the tasks that it took.
    if (state.connectedUnder !== oldest.fingerprint) actor.close("its CA was retired");
    return reply;
  };
}
