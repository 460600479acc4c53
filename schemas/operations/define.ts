import type { z } from "zod";
import type { Role } from "../entities/access.ts";

/** One operation. The same definition validates requests, types the client and writes the reference. */
export interface Operation {
  summary: string;
  request: z.ZodObject;
  result: z.ZodObject;
  /** Whether repeating this request could do the work twice, so that a client must not do so by itself. */
  unrepeatable?: (fields: object) => boolean;
}

export type Operations = Record<string, Operation>;

export interface ControllerOperation extends Operation {
  /** The least role that may call it. */
  role: Role;
  /** It goes into the audit log. */
  audited?: true;
}

export type ControllerOperations = Record<string, ControllerOperation>;
