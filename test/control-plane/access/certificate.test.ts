import { execFileSync } from "node:child_process";
import { X509Certificate } from "node:crypto";
import { once } from "node:events";
import { cpSync, existsSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { connect as connectTls } from "node:tls";
import test from "ava";
import { startBroker } from "../../../broker/index.ts";
import { connect, WrongServer } from "../../../client/index.ts";
import { Authority, newAuthorityPem } from "../../../control-plane/access/certificate-authority.ts";
import { ServerCertificates } from "../../../control-plane/ca/server-certificates.ts";
import { openDataFolder } from "../../../control-plane/data-folder.ts";
import { parseJoinString } from "../../../schemas/protocol/join-string.ts";
import { SERVER_NAME } from "../../../schemas/protocol/tls.ts";
import { runMuster, tempDir, until } from "../../support/process.ts";
import { asHost, connack, enrollHost, newToken } from "../../support/raw-client.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const openssl = (...args) => execFileSync("openssl", args, { encoding: "utf8", stdio: "pipe" });

/** Rejects unless the certificate at this port is valid for the name under this CA. */
async function certificateAt(port, ca, servername = undefined) {
  const socket = connectTls({ host: "127.0.0.1", port, ca, servername });
  await once(socket, "secureConnect");
  const certificate = socket.getPeerX509Certificate();
  socket.destroy();
  return certificate;
}

test("the certificate passes OpenSSL's strict checks, today and in 1970", async (t) => {
  const file = join(tempDir(), "server.pem");
  writeFileSync(file, (await certificateAt(server.port, server.ca)).toString());
  const strict = ["-x509_strict", "-purpose", "sslserver", "-CAfile", join(server.dataDir, "ca.pem")];
  t.regex(openssl("verify", ...strict, "-verify_hostname", "localhost", file), /OK/);
  t.regex(openssl("verify", ...strict, "-attime", "1", file), /OK/);
});

test("no certificate starts before 1970, which rustls and Firefox refuse", async (t) => {
  const certificates = [await certificateAt(server.port, server.ca), new X509Certificate(server.ca)];
  for (const { validFrom } of certificates) t.is(Date.parse(validFrom), 0);
});

test("a CA from 1969 keeps its fingerprint, and outside clients get a lasting copy from 1970", async (t) => {
  const folder = tempDir();
  cpSync("test/fixtures/stored/format-1/server", folder, { recursive: true });
  const published = () => readFileSync(join(folder, "ca.pem"), "utf8");
  const pinned = published();
  const [authority] = (await openDataFolder(folder)).authorities;
  const copy = published();
  t.is(authority.certificate, pinned);
  t.is(Date.parse(new X509Certificate(copy).validFrom), 0);
  await openDataFolder(folder);
  t.is(published(), copy);

  const { tls } = await authority.issue(["127.0.0.1"]);
  const broker = await startBroker({ host: "127.0.0.1", port: 0, tls, gateway: undefined, onError: t.fail });
  t.teardown(broker.close);
  for (const ca of [pinned, copy]) t.is(Date.parse((await certificateAt(broker.port, ca)).validFrom), 0);
});

test("the certificate and join strings follow --advertise, and hosts keep their trust", async (t) => {
  const own = await ownServer(t, server, "--advertise", "old.example");
  const [host, ca] = [await enrollHost(own), own.ca];
  await own.stop();
  await own.start(["--advertise", "Lab.example:443", "--advertise", "2001:db8::7"]);
  t.truthy((await certificateAt(own.port, ca, "lab.example")).checkIP("2001:db8::7"));
  await t.throwsAsync(certificateAt(own.port, ca, "old.example"), { code: "ERR_TLS_CERT_ALTNAME_INVALID" });
  const { urls } = parseJoinString((await newToken(own)).join);
  t.deepEqual(urls, ["mqtts://lab.example:443", `mqtts://[2001:db8::7]:${own.port}`]);
  t.is(await connack(asHost({ ...own, ca }, host)), 0);
});

test("a certificate that is due is replaced while the broker serves", async (t) => {
  const authority = new Authority(await newAuthorityPem());
  const certificates = new ServerCertificates(["127.0.0.1"]);
  await certificates.issue([authority]);
  const { tls, renewAt } = certificates;
  const broker = await startBroker({ host: "127.0.0.1", port: 0, tls, gateway: undefined, onError: t.fail });
  t.teardown(broker.close);
  const served = () => certificateAt(broker.port, authority.certificate);
  const before = await served();
  t.true(renewAt < new Date(before.validTo));
  certificates.onChange(broker.useCertificate);
  certificates.renewAt = new Date();
  t.teardown(certificates.keepRenewing(10));
  await until(async () => (await served()).serialNumber !== before.serialNumber);
});

for (const keyType of [["rsa:2048"], ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"]]) {
  test(`an operator's ${keyType[0]} certificate is shown to browsers, never to Muster's clients`, async (t) => {
    const [cert, key] = ["cert.pem", "key.pem"].map((name) => join(tempDir(), name));
    const subject = ["-subj", "/CN=lab.example", "-addext", "subjectAltName=DNS:lab.example"];
    openssl("req", "-x509", "-newkey", ...keyType, "-nodes", ...subject, "-out", cert, "-keyout", key);
    const own = await ownServer(t, server, "--advertise", "lab.example", "--https-cert", cert, "--https-key", key);
    t.is((await certificateAt(own.httpPort, readFileSync(cert), "lab.example")).subject, "CN=lab.example");
    t.is((await certificateAt(own.httpPort, own.ca, SERVER_NAME)).subject, "CN=Muster server");
    t.is((await certificateAt(own.port, own.ca, "lab.example")).subject, "CN=Muster server");
    const byName = await connect({ ...own.admin.profile, urls: [`wss://localhost:${own.httpPort}/mqtt`] });
    await t.notThrowsAsync(byName.request("server/info", {}));
    await byName.close();
  });
}

test("the library refuses a server under another CA, and a wrong key, and skips a dead address", async (t) => {
  const { profile } = server.admin;
  const ca = new Authority(await newAuthorityPem()).certificate;
  await t.throwsAsync(connect({ ...profile, ca }), { instanceOf: WrongServer });
  await t.throwsAsync(connect({ ...profile, secret: "wrong" }), { name: "ConnectionRefused" });
  const controller = await connect({ ...profile, urls: [`mqtts://127.0.0.1:${server.httpPort}`, server.url] });
  t.is((await controller.request("server/info", {})).registration, "approve");
  await controller.close();
});

test("the CA's key and the admin's profile are private", (t) => {
  for (const name of ["ca-key.pem", "admin.json"]) t.is(statSync(join(server.dataDir, name)).mode & 0o777, 0o600);
  t.notRegex(server.ca, /PRIVATE/);
});

const damages = {
  "a missing CA key": [{ "ca-key.pem": null }, /ca-key\.pem.*Restore it/],
  "a missing CA key and server.json": [{ "ca-key.pem": null, "server.json": null }, /ca-key\.pem.*Restore it/],
  "an emptied CA key": [{ "ca-key.pem": "" }, /ca-key\.pem is damaged/],
  "a cut-off server.json": [{ "server.json": '{"form' }, /server\.json is damaged/],
  "a newer format": [{ "server.json": '{"format":2}' }, /format 2.*Upgrade/],
  "a cut-off admin.json": [{ "admin.json": '{"secret": hush' }, /admin\.json is damaged\. Delete it/],
};
for (const [name, [files, message]] of Object.entries(damages)) {
  test(`a data folder with ${name} is refused by name, and left as it is`, async (t) => {
    const folder = tempDir();
    cpSync(server.dataDir, folder, { recursive: true });
    for (const [file, text] of Object.entries(files)) {
      if (text === null) rmSync(join(folder, file));
      else writeFileSync(join(folder, file), text);
    }
    const { code, stderr } = await runMuster(["server", "--data-dir", folder, "--mongodb-uri", "unused"]);
    t.is(code, 1);
    t.regex(stderr, message);
    t.notRegex(stderr, /hush|\n +at /);
    t.is(readFileSync(join(folder, "ca.pem"), "utf8"), server.ca);
    for (const [file, text] of Object.entries(files)) t.is(existsSync(join(folder, file)), text !== null);
  });
}

test("ca.pem and admin.json are made again if they are lost", async (t) => {
  const own = await ownServer(t, server);
  const { ca } = own;
  await own.stop();
  for (const name of ["ca.pem", "admin.json"]) rmSync(join(own.dataDir, name));
  await own.start();
  t.is(own.ca, ca);
  t.is((await enrollHost(own)).state, "active");
});
