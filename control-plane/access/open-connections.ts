import { KeyedListeners } from "../../system/keyed-listeners.ts";
import type { HostStore } from "../model/host.ts";

/** For each credential's id, a callback that closes each of its connections, over any transport. */
export class OpenConnections extends KeyedListeners {
  constructor(hosts: HostStore) {
    super();
    hosts.onChange(({ _id, state }) => state.admission === "revoked" && this.closeAll(_id));
  }

  closeAll(credentialId: string): void {
    this.notify(credentialId);
  }
}
