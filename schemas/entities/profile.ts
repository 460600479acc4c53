// Every command reads a profile, and most need zod for nothing else, so this does without it.
import { ID, NOT_AN_ID } from "../patterns.ts";

/** What a controller needs to reach and trust the servers, and to prove who it is. */
export interface Profile {
  urls: string[];
  ca: string;
  key_id: string;
  secret: string;
}

function isServerUrl(url: unknown): url is string {
  return typeof url === "string" && /^(mqtts|wss|https):$/.test(URL.parse(url)?.protocol ?? "");
}

/** The profile in this JSON, without any other fields. `refuse` is told the first fault, which quotes no value. */
export function profileFrom(json: unknown, refuse: (fault: string) => never): Profile {
  const { urls, ca, key_id, secret } = (json ?? {}) as Record<string, unknown>;
  if (!Array.isArray(urls) || urls.length === 0) refuse("urls: must be a list of at least one URL");
  if (!urls.every(isServerUrl))
    refuse("urls: each must be a URL such as mqtts://lab.example:8883 or wss://lab.example/mqtt");
  if (typeof ca !== "string" || !ca.includes("BEGIN CERTIFICATE")) refuse("ca: must be a certificate in PEM form");
  if (typeof key_id !== "string" || !ID.test(key_id)) refuse(`key_id: ${NOT_AN_ID}`);
  if (typeof secret !== "string" || !secret) refuse("secret: must be text");
  return { urls: urls.map((url) => url.trim()), ca, key_id, secret };
}
