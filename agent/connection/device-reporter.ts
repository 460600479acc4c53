import type { Connection } from "../../client/transport/connection.ts";
import type { RequestOf } from "../../schemas/operations/index.ts";

export type DeviceStatuses = RequestOf<"host", "heartbeat">["devices"];
export type ConfigStatus = Omit<RequestOf<"host", "describe">, "agent_version">;

/** The agent's devices, as its connection sees them. */
export interface DeviceReporter {
  /**
   * Enrolls each device that is new or changed since the last call on this connection; on a new connection, all of
   * them. It is cheap when there is nothing to do. A device that the server refuses is logged and left out, so this
   * rejects only when the server is unavailable.
   */
  enroll(connection: Connection<"host">): Promise<void>;
  /** The status of every enrolled device, for a heartbeat. */
  statuses(): DeviceStatuses;
  /** The config in force, and the error if the file could not be loaded. */
  configStatus(): ConfigStatus;
  /** Calls the listener whenever `enroll` has work or a status would differ. Returns a function that removes it. */
  onChange(listener: () => void): () => void;
  stop(): Promise<void>;
}
