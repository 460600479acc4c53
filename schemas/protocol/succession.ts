import { z } from "zod";

/** One CA's word that another replaces it. Both are PEM, and the signature is of `successionStatement(to)`. */
export const succession = z.object({ from: z.string(), to: z.string(), signature: z.base64() });

export type Succession = z.infer<typeof succession>;

/** Lists them all, to anyone. */
export const SUCCESSIONS_PATH = "/successions";

export function successionStatement(certificate: string): string {
  return `Muster CA succeeded by\n${certificate}`;
}
