import "reflect-metadata";
import { KeyObject } from "node:crypto";
import { once } from "node:events";
import { connect, createServer } from "node:tls";
import * as x509 from "@peculiar/x509";
import test from "ava";
import { connectVerified, WrongServer } from "../../../client/transport/pinning.ts";
import { SERVER_NAME } from "../../../schemas/protocol/tls.ts";
import { never } from "../../../system/async.ts";

const ALGORITHM = { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" };
const inDays = (days) => new Date(Date.now() + days * 86_400_000);

async function certify(subject, signer, extensions, dates = {}) {
  const keys = await crypto.subtle.generateKey(ALGORITHM, true, ["sign", "verify"]);
  const certificate = await x509.X509CertificateGenerator.create({
    subject,
    issuer: signer?.subject ?? subject,
    notBefore: inDays(-2),
    notAfter: inDays(2),
    ...dates,
    publicKey: keys.publicKey,
    signingKey: (signer?.keys ?? keys).privateKey,
    signingAlgorithm: ALGORITHM,
    extensions,
  });
  return { subject, keys, pem: `${certificate.toString("pem")}\n` };
}

const newCa = (dates = {}) => certify("CN=CA", undefined, [new x509.BasicConstraintsExtension(true, 0, true)], dates);

function newServer(signer, { name = SERVER_NAME, usage = x509.ExtendedKeyUsage.serverAuth, ...dates } = {}) {
  const names = new x509.SubjectAlternativeNameExtension([{ type: "dns", value: name }]);
  return certify("CN=Server", signer, [names, new x509.ExtendedKeyUsageExtension([usage])], dates);
}

/** Serves the first certificate, with the rest as its chain. */
async function serve(t, chain) {
  const key = KeyObject.from(chain[0].keys.privateKey).export({ type: "pkcs8", format: "pem" });
  const server = createServer({ key, cert: chain.map(({ pem }) => pem).join("") }, (socket) =>
    // The client may reset the connection straight after the handshake.
    socket.on("error", () => {}).destroySoon(),
  );
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.teardown(() => server.close());
  const { port } = server.address();
  return {
    byMuster: async (ca) =>
      void (await connectVerified({ url: `mqtts://127.0.0.1:${port}`, ca }, "mqtt", never())).destroy(),
    async byOpenSsl(ca) {
      const socket = connect({ host: "127.0.0.1", port, ca, servername: SERVER_NAME });
      await once(socket, "secureConnect").finally(() => socket.destroy());
    },
  };
}

const ca = await newCa();
const genuine = await newServer(ca);

const namesake = await newCa();
const expiredCa = await newCa({ notAfter: inDays(-1) });
const refused = {
  "is from a CA of the same name": [/another CA/, [await newServer(namesake), namesake]],
  "only has the pinned CA in its chain": [/another CA/, [await newServer(namesake), ca]],
  "only has a genuine one in its chain": [/another CA/, [await newServer(namesake), genuine, ca]],
  "was signed by a genuine server": [/another CA/, [await newServer(genuine), genuine, ca]],
  "signed itself": [/another CA/, [await newServer(undefined)]],
  "is for another name": [/not for/, [await newServer(ca, { name: "lab.example" })]],
  "is a client's": [/not a server's/, [await newServer(ca, { usage: x509.ExtendedKeyUsage.clientAuth })]],
  "has expired": [/it has expired/, [await newServer(ca, { notAfter: inDays(-1) })]],
  "is not yet valid": [/not yet valid/, [await newServer(ca, { notBefore: inDays(1) })]],
  "is from a pinned CA that has expired": [/the CA has expired/, [await newServer(expiredCa)], expiredCa],
  "is from a pinned certificate that is no CA": [/another CA/, [await newServer(genuine)], genuine],
};

test("a server with a certificate from the pinned CA is accepted, as by OpenSSL", async (t) => {
  const { byMuster, byOpenSsl } = await serve(t, [genuine, ca]);
  await t.notThrowsAsync(Promise.all([byMuster(ca.pem), byOpenSsl(ca.pem)]));
});

for (const [fault, [message, chain, pinned = ca]] of Object.entries(refused)) {
  test(`a certificate that ${fault} is refused, as by OpenSSL`, async (t) => {
    const { byMuster, byOpenSsl } = await serve(t, chain);
    await t.throwsAsync(byMuster(pinned.pem), { instanceOf: WrongServer, message });
    await t.throwsAsync(byOpenSsl(pinned.pem));
  });
}

test("only the first CA of a profile is trusted, and a damaged one trusts nobody", async (t) => {
  const { byMuster } = await serve(t, [genuine, ca]);
  await t.throwsAsync(byMuster(namesake.pem + ca.pem), { instanceOf: WrongServer });
  await t.throwsAsync(byMuster(ca.pem.replace(/\n.{8}/, "\n")), { instanceOf: WrongServer, message: /damaged/ });
});
