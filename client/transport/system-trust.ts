import { readFileSync } from "node:fs";
import tls from "node:tls";
import { isSystemError } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";

/** Where Debian and Alpine, Red Hat, and SUSE keep the CAs that the system trusts. */
const BUNDLES = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

let certificates: string[] | undefined;

function read(path: string | undefined): string[] {
  return (path && tryIgnoring(isSystemError, () => [readFileSync(path, "utf8")])) || [];
}

function readStore(): string[] {
  const { SSL_CERT_FILE } = process.env;
  const bundle = SSL_CERT_FILE ? read(SSL_CERT_FILE) : BUNDLES.flatMap(read).slice(0, 1);
  if (bundle.length > 0) return bundle;
  // From 22.15, Node can read the stores of macOS and Windows.
  const { getCACertificates } = tls as { getCACertificates?(store: "system"): string[] };
  return [...tls.rootCertificates, ...(getCACertificates?.("system") ?? [])];
}

/** The CAs that this machine trusts, as PEM. By itself Node uses a list of its own, which lacks a company's CA. */
export function systemCertificates(): string[] {
  certificates ??= [...readStore(), ...read(process.env.NODE_EXTRA_CA_CERTS)];
  return certificates;
}
