import type { z } from "zod";

/** One operation. The same definition validates requests, types the client and writes the reference. */
export interface Operation {
  summary: string;
  request: z.ZodObject;
  result: z.ZodObject;
  /** Repeating it could do the work twice, so a client must not do so by itself. */
  unrepeatable?: true;
}

export type Operations = Record<string, Operation>;
