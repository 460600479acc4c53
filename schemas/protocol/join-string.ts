import { Problem } from "../errors.ts";
import { authorityOf, ingressUrl, webSocketUrl } from "./http.ts";

/** All that a machine needs to join: where the servers are, how to recognise them, and perhaps a token. */
export interface JoinDetails {
  /** All have the same one of these forms: `mqtts://host:port`, `wss://host:port/mqtt` or `https://host:port/mqtt`. */
  urls: string[];
  /** SHA-256 of the CA's certificate, in lower-case hex. */
  fingerprint: string;
  token?: string;
}

const JOIN_STRING =
  /^muster(?:\+(?<scheme>wss|https))?:\/\/(?<addresses>[^/\s]+)\/(?<fingerprint>[0-9a-f]{64})(?:\/(?<token>[\x21-\x7e]{1,256})?)?$/;
const ADDRESS = /^(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):(?!0+$)\d{1,5}$/;

/**
 * `muster://HOST:PORT[,HOST:PORT]/FINGERPRINT[/TOKEN]`, or `muster+wss://` for WebSockets, or `muster+https://` for an
 * ingress. The token comes last, so that a script can append one.
 */
export function formatJoinString({ urls, fingerprint, token }: JoinDetails): string {
  const addresses = urls.map(authorityOf).join(",");
  const scheme = /^(wss|https):/.exec(urls[0] ?? "")?.[1];
  return `muster${scheme ? `+${scheme}` : ""}://${addresses}/${fingerprint}${token ? `/${token}` : ""}`;
}

/** The error never quotes the text, which may hold a token. */
export function parseJoinString(text: string): JoinDetails {
  const { scheme, addresses, fingerprint, token } = JOIN_STRING.exec(text.trim())?.groups ?? {};
  const list = addresses?.split(",") ?? [];
  const urls = list.map((address) =>
    !scheme ? `mqtts://${address}` : (scheme === "wss" ? webSocketUrl : ingressUrl)(address),
  );
  if (!fingerprint || !list.every((address) => ADDRESS.test(address)) || !urls.every((url) => URL.canParse(url))) {
    throw new Problem(
      "The join string is not of the form muster://HOST:PORT/FINGERPRINT/TOKEN. " +
        "Copy the whole of it, on one line, from `muster token create`.",
    );
  }
  return token ? { urls, fingerprint, token } : { urls, fingerprint };
}
