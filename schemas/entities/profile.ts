import { z } from "zod";
import { id } from "../fields.ts";

/** What a controller needs to reach and trust the servers, and to prove who it is. */
export const profile = z.object({
  urls: z
    .array(
      z.url({
        protocol: /^(mqtts|wss|https)$/,
        error: "must be a URL such as mqtts://lab.example:8883 or wss://lab.example/mqtt",
      }),
    )
    .min(1),
  ca: z.string().includes("BEGIN CERTIFICATE", { error: "must be a certificate in PEM form" }),
  key_id: id,
  secret: z.string().min(1),
});

export type Profile = z.infer<typeof profile>;
