import { readFileSync } from "node:fs";
import tls, { createSecureContext, type SecureContext } from "node:tls";
import { isSystemError } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";
import { type Hop, HopFailed } from "./hops.ts";

/** Where Debian and Alpine, Red Hat, and SUSE keep the CAs that the system trusts. */
const BUNDLES = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

export const HOW_TO_TRUST = "Check this machine's clock, and add the certificate's CA to the system's store.";

/** Parsing the store costs far more than reading it. */
let last: { pem: string; context: SecureContext } | undefined;

function read(path: string | undefined): string[] {
  return (path && tryIgnoring(isSystemError, () => [readFileSync(path, "utf8")])) || [];
}

function defaultStore(): string[] {
  const bundle = BUNDLES.flatMap(read).slice(0, 1);
  if (bundle.length > 0) return bundle;
  // From 22.15, Node can read the stores of macOS and Windows.
  const { getCACertificates } = tls as { getCACertificates?(store: "system"): string[] };
  return [...tls.rootCertificates, ...(getCACertificates?.("system") ?? [])];
}

/**
 * The CAs that this machine trusts now, so that a running agent follows changes to them. By itself Node uses a list of
 * its own, which lacks a company's CA. `hop` and `url` are for the error.
 */
export function systemTrust(hop: Hop, url: string): SecureContext {
  const { SSL_CERT_FILE, NODE_EXTRA_CA_CERTS } = process.env;
  const store = SSL_CERT_FILE ? read(SSL_CERT_FILE) : defaultStore();
  // The file may be there to exclude the public CAs, so they are no fallback for it.
  if (store.length === 0)
    throw new HopFailed(hop, url, `cannot read ${SSL_CERT_FILE}`, "Correct SSL_CERT_FILE, or unset it.");
  const ca = [...store, ...read(NODE_EXTRA_CA_CERTS)];
  const pem = ca.join("\n");
  if (last?.pem !== pem) last = { pem, context: createSecureContext({ ca }) };
  return last.context;
}
