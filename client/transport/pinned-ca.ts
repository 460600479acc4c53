// To trust even one CA, Node first parses all its public ones, which takes as long as starting Node. A fleet's CA signs
// its servers' certificates itself, so there is no chain to build, and this checks the one link.
import type { X509Certificate } from "node:crypto";
import { SERVER_NAME } from "../../schemas/protocol/tls.ts";

/** The extended key usage of a TLS server. */
const SERVER_AUTH = "1.3.6.1.5.5.7.3.1";

function faultInDates({ validFrom, validTo }: X509Certificate): string | undefined {
  // Negated, so that a date that cannot be read fails.
  if (!(Date.parse(validFrom) <= Date.now())) return "is not yet valid";
  if (!(Date.now() <= Date.parse(validTo))) return "has expired";
  return undefined;
}

/** Why this is not a Muster server's certificate from that CA. Undefined if it is. */
export function faultInCertificate(certificate: X509Certificate | undefined, ca: X509Certificate): string | undefined {
  if (!certificate) return "it showed none";
  if (!ca.ca || !certificate.checkIssued(ca) || !certificate.verify(ca.publicKey)) return "another CA signed it";
  if (!certificate.checkHost(SERVER_NAME, { subject: "never", wildcards: false }))
    return `it is not for ${SERVER_NAME}`;
  // Node's `keyUsage` is the extended one.
  if (certificate.ca || !certificate.keyUsage?.includes(SERVER_AUTH)) return "it is not a server's";
  const [own, signers] = [faultInDates(certificate), faultInDates(ca)];
  return own ? `it ${own}` : signers && `the CA ${signers}`;
}
