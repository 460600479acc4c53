import type { z } from "zod";

/** One operation. The same definition validates requests, types the client and writes the reference. */
export interface Operation {
  summary: string;
  request: z.ZodObject;
  result: z.ZodObject;
  /** Whether repeating this request could do the work twice, so that a client must not do so by itself. */
  unrepeatable?: (fields: object) => boolean;
}

export type Operations = Record<string, Operation>;
