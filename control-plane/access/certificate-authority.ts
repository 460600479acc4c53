import "reflect-metadata";
import {
  createCipheriv,
  createDecipheriv,
  createPrivateKey,
  hkdfSync,
  KeyObject,
  X509Certificate as NodeCertificate,
  randomBytes,
  sign,
} from "node:crypto";
import { isIP } from "node:net";
import type { SecureContextOptions } from "node:tls";
import * as x509 from "@peculiar/x509";
import { Problem } from "../../schemas/errors.ts";
import { type Succession, successionStatement } from "../../schemas/protocol/succession.ts";
import { SERVER_NAME, TLS_CURVES } from "../../schemas/protocol/tls.ts";
import { isLibraryError } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";

const ALGORITHM = { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" };
const DAY_MS = 86_400_000;
const CERTIFICATE_LIFE_MS = 365 * DAY_MS;
const RENEW_AFTER_MS = 30 * DAY_MS;
/** A board with no clock battery boots in 1970, and must accept the server. rustls and Firefox refuse any earlier date. */
const VALID_FROM = new Date(0);
/** RFC 5280's date for "no expiry". Every host pins the CA, so it must outlast them all. */
const NEVER = new Date("9999-12-31T23:59:59Z");
const SEAL = { cipher: "aes-256-gcm", keyBytes: 32, nonceBytes: 12, tagBytes: 16 } as const;
const CERTIFICATE_PEM = /-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----\n/g;

export interface ServerCertificate {
  /** The chain includes the CA, where a joining host finds it by its fingerprint. */
  tls: SecureContextOptions;
  renewAt: Date;
}

function newKeys(): Promise<CryptoKeyPair> {
  return crypto.subtle.generateKey(ALGORITHM, true, ["sign", "verify"]);
}

function privatePem(key: CryptoKey): string {
  return KeyObject.from(key as Parameters<typeof KeyObject.from>[0]).export({ type: "pkcs8", format: "pem" }) as string;
}

async function selfSigned(keys: CryptoKeyPair): Promise<string> {
  const keyId = await x509.SubjectKeyIdentifierExtension.create(keys.publicKey);
  const certificate = await x509.X509CertificateGenerator.createSelfSigned({
    name: `CN=Muster CA ${keyId.keyId.slice(0, 8)}`,
    notBefore: VALID_FROM,
    notAfter: NEVER,
    keys,
    signingAlgorithm: ALGORITHM,
    extensions: [
      new x509.BasicConstraintsExtension(true, 0, true),
      new x509.KeyUsagesExtension(x509.KeyUsageFlags.keyCertSign, true),
      keyId,
    ],
  });
  return `${certificate.toString("pem")}\n`;
}

/** Makes a CA, as one PEM text that holds its key and its certificate. */
export async function newAuthorityPem(): Promise<string> {
  const keys = await newKeys();
  return privatePem(keys.privateKey) + (await selfSigned(keys));
}

/** The fleet's own certificate authority. It signs nothing but the certificates of Muster servers, and its successor. */
export class Authority {
  /** The CA's certificate, as PEM. */
  readonly certificate: string;
  readonly fingerprint: string;
  readonly #key: KeyObject;

  /** Throws if the text does not hold a certificate and its key. */
  constructor(pem: string) {
    const certificate = new NodeCertificate(pem);
    this.#key = createPrivateKey(pem);
    if (!certificate.checkPrivateKey(this.#key)) throw new Error("the key does not belong to the certificate");
    this.certificate = certificate.toString();
    this.fingerprint = certificate.fingerprint256.replaceAll(":", "").toLowerCase();
  }

  /** The key and the certificate. */
  toPem(): string {
    return `${this.#key.export({ type: "pkcs8", format: "pem" })}${this.certificate}`;
  }

  vouchFor({ certificate: to }: Authority): Succession {
    const signature = sign("sha256", Buffer.from(successionStatement(to)), this.#key).toString("base64");
    return { from: this.certificate, to, signature };
  }

  /** Encrypts another CA, so that only a holder of this one's key can read it, or could have written it. */
  seal(other: Authority): string {
    const nonce = randomBytes(SEAL.nonceBytes);
    const cipher = createCipheriv(SEAL.cipher, this.#sealingKey(), nonce);
    return Buffer.concat([nonce, cipher.update(other.toPem()), cipher.final(), cipher.getAuthTag()]).toString("base64");
  }

  unseal(sealed: string): Authority {
    const bytes = Buffer.from(sealed, "base64");
    const [nonce, text] = [bytes.subarray(0, SEAL.nonceBytes), bytes.subarray(SEAL.nonceBytes, -SEAL.tagBytes)];
    try {
      const cipher = createDecipheriv(SEAL.cipher, this.#sealingKey(), nonce, { authTagLength: SEAL.tagBytes });
      cipher.setAuthTag(bytes.subarray(-SEAL.tagBytes));
      return new Authority(Buffer.concat([cipher.update(text), cipher.final()]).toString());
    } catch (cause) {
      throw new Problem("The database's copy of the new CA is damaged. Copy ca-key.pem from a server that has it.", {
        cause,
      });
    }
  }

  #sealingKey(): Buffer {
    // The bare scalar, since a key's DER may differ between versions of OpenSSL.
    const scalar = Buffer.from(this.#key.export({ format: "jwk" }).d as string, "base64url");
    return Buffer.from(hkdfSync("sha256", scalar, "", "muster ca rotation", SEAL.keyBytes));
  }

  /**
   * The certificate for browsers and other outside clients. A CA that was made valid from 1969 is pinned by its
   * fingerprint, so it stays, and they get a copy with the same name and key. One in `published` is used again.
   */
  async publicCertificate(published: string): Promise<string> {
    const own = new x509.X509Certificate(this.certificate);
    if (own.notBefore >= VALID_FROM) return this.certificate;
    const isCopy = (pem: string): boolean => {
      const other = new NodeCertificate(pem);
      return (
        other.checkPrivateKey(this.#key) && other.verify(other.publicKey) && new Date(other.validFrom) >= VALID_FROM
      );
    };
    const copy = published.match(CERTIFICATE_PEM)?.find((pem) => tryIgnoring(isLibraryError, () => isCopy(pem)));
    return copy ?? selfSigned({ privateKey: await this.#signingKey(), publicKey: await own.publicKey.export() });
  }

  #signingKey(): Promise<CryptoKey> {
    const der = new Uint8Array(this.#key.export({ type: "pkcs8", format: "der" }));
    return crypto.subtle.importKey("pkcs8", der, ALGORITHM, false, ["sign"]);
  }

  /** A certificate for these names and addresses, with a new key that is never written to disk. */
  async issue(names: string[]): Promise<ServerCertificate> {
    const issuer = new x509.X509Certificate(this.certificate);
    const keys = await newKeys();
    const alternativeNames = [...new Set([SERVER_NAME, ...names])].map((value) => ({
      type: isIP(value) ? ("ip" as const) : ("dns" as const),
      value,
    }));
    const certificate = await x509.X509CertificateGenerator.create({
      subject: "CN=Muster server",
      issuer: issuer.subject,
      notBefore: VALID_FROM,
      notAfter: new Date(Date.now() + CERTIFICATE_LIFE_MS),
      publicKey: keys.publicKey,
      signingKey: await this.#signingKey(),
      signingAlgorithm: ALGORITHM,
      extensions: [
        new x509.BasicConstraintsExtension(false, undefined, true),
        new x509.KeyUsagesExtension(x509.KeyUsageFlags.digitalSignature, true),
        new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage.serverAuth]),
        new x509.SubjectAlternativeNameExtension(alternativeNames),
        await x509.AuthorityKeyIdentifierExtension.create(issuer.publicKey),
      ],
    });
    return {
      tls: {
        key: privatePem(keys.privateKey),
        cert: `${certificate.toString("pem")}\n${this.certificate}`,
        ecdhCurve: TLS_CURVES,
      },
      renewAt: new Date(Date.now() + RENEW_AFTER_MS),
    };
  }
}

/** The CAs in a text that has each one's key and then its certificate. Throws if any is damaged. */
export function parseAuthorities(text: string): Authority[] {
  return text
    .split(/(?<=-----END CERTIFICATE-----\s+)(?=-----BEGIN PRIVATE KEY-----)/)
    .map((pem) => new Authority(pem));
}
