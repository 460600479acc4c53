import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { copyFileSync, readFileSync, statSync } from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import test, { type ExecutionContext } from "ava";
import { newMachine, occurrences, writeTree } from "../../support/agent.ts";
import { CHECKOUT } from "../../support/deploy.ts";
import { freePort, runMuster, spawnProgram, tempDir, until } from "../../support/process.ts";
import { fileWith } from "../../support/real-host.ts";
import { newLink } from "../../support/shaped-link.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { useWholeRoute } from "../../support/whole-route.ts";

const page = readFileSync(join(CHECKOUT, "docs/networks.md"), "utf8");
const certificates = tempDir();
const [cert, key] = [join(certificates, "lab.pem"), join(certificates, "lab.key")];
const subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"];
const newKey = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"];
execFileSync("openssl", ["req", "-x509", ...newKey, ...subject, "-out", cert, "-keyout", key], { stdio: "ignore" });
const TRUSTING = { SSL_CERT_FILE: cert };
// The address that it advertises leads nowhere, so that a client finds no way around. With a certificate for browsers,
// each route has to ask for the fleet's.
const server = await sharedServer(test, {
  args: ["--advertise", "127.0.0.2:1", "--https-cert", cert, "--https-key", key],
});

/** A config from the manual, with its example values replaced. */
function documented(language: string, values: Record<string, string>): string {
  const config = page.split(`\`\`\`${language}\n`)[1].split("```")[0];
  return Object.entries(values).reduce((text, [example, value]) => text.replaceAll(example, value), config);
}

async function startTool(t: ExecutionContext, argv: string[], configFor: (port: number, folder: string) => string) {
  const [port, folder] = [await freePort(), tempDir()];
  writeTree(folder, { config: configFor(port, folder) });
  const env = { PATH: `${process.env.PATH}:/usr/sbin` };
  const tool = spawnProgram(argv[0], [...argv.slice(1), join(folder, "config")], { env, cwd: folder });
  t.teardown(() => tool.stop("SIGKILL"));
  await until(async () => {
    if (tool.child.exitCode !== null) throw new Error(tool.output());
    const socket = connect(port, "127.0.0.1");
    return once(socket, "connect").then(
      () => socket.destroy(),
      () => false,
    );
  });
  return { port, output: tool.output };
}

function tinyproxy(t: ExecutionContext, allowedPort: number) {
  return startTool(t, ["tinyproxy", "-d", "-c"], (port) => {
    const values = { 443: `${allowedPort}`, "Port 3128\nB": `Port ${port}\nB`, USER: "ann", PASSWORD: "s3-cret" };
    return `Listen 127.0.0.1\nLogLevel Connect\n${documented("text", values)}`;
  });
}

function haproxy(t: ExecutionContext) {
  const values = { ":8443": `:${server.httpPort}`, "lab.example.com": "localhost" };
  return startTool(
    t,
    ["haproxy", "-db", "-f"],
    (port) => `global\n  maxconn 100\n${documented("haproxy", { "bind :443": `bind 127.0.0.1:${port}`, ...values })}`,
  );
}

function nginx(t: ExecutionContext, upstreamPort = server.httpPort, changes = {}) {
  return startTool(t, ["nginx", "-e", "stderr", "-c"], (port, folder) => {
    const site = documented("nginx", {
      "listen 443": `listen 127.0.0.1:${port}`,
      ":8443": `:${upstreamPort}`,
      "/etc/nginx/ca.pem": join(server.dataDir, "ca.pem"),
      "/etc/nginx": certificates,
      ...changes,
    });
    const temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map((use) => `${use}_temp_path ${folder};`);
    return `daemon off; master_process off; pid ${folder}/pid; events {} http { access_log off; ${temporary.join(" ")} ${site} }`;
  });
}

const joinString = async (...flags: string[]): Promise<string> =>
  (await server.cli("token", "join-string", ...flags)).stdout.trim();

/** The hop that `agent doctor` names, or "none". */
async function failingHop(t: ExecutionContext, flags: string[], env: Record<string, string> = {}): Promise<string> {
  const { stdout } = await newMachine(t, env).run("doctor", "--json", "--join", await joinString(...flags));
  t.notRegex(stdout, /s3-cret|wrong-word/);
  return JSON.parse(stdout).find(({ check }) => check === "server").hop ?? "none";
}

test.serial("every connection of an agent and of commands goes through tinyproxy, with a login", async (t) => {
  const link = newLink();
  t.teardown(link.close);
  const port = await link.listen({ host: "127.0.0.1", port: server.httpPort });
  const proxy = await tinyproxy(t, port);
  const env = { https_proxy: `http://ann:s3%2Dcret@127.0.0.1:${proxy.port}`, no_proxy: "other.example" };
  await useWholeRoute(t, server, { flags: ["--websocket", `localhost:${port}`], env });
  await until(() => occurrences(proxy.output(), `CONNECT localhost:${port} `) === link.connections);
});

test.serial("an https:// proxy gets the login only once its certificate is verified", async (t) => {
  const proxy = await tinyproxy(t, server.httpPort);
  const pem = fileWith(readFileSync(cert, "utf8") + readFileSync(key, "utf8"));
  const { port } = await startTool(t, ["haproxy", "-db", "-f"], (port) =>
    [
      "global\n  maxconn 100\nlisten proxy",
      `bind 127.0.0.1:${port} ssl crt ${pem}`,
      `server plain 127.0.0.1:${proxy.port}\n`,
    ].join("\n  "),
  );
  const flags = ["--websocket", `localhost:${server.httpPort}`];
  const env = { HTTPS_PROXY: `https://ann:s3-cret@localhost:${port}`, NODE_TLS_REJECT_UNAUTHORIZED: "0" };
  const { stdout } = await newMachine(t, env).run("doctor", "--join", await joinString(...flags));
  t.regex(stdout, /hop: proxy.*The proxy has no certificate that this system trusts/);
  t.false(proxy.output().includes("CONNECT localhost"));
  t.is(await failingHop(t, flags, { ...env, ...TRUSTING }), "none");
  await until(() => proxy.output().includes("CONNECT localhost"));
});

test.serial("everything passes HAProxy, which routes by SNI", async (t) => {
  const { port } = await haproxy(t);
  await useWholeRoute(t, server, { flags: ["--websocket", `localhost:${port}`] });
  t.is(await failingHop(t, ["--websocket", `127.0.0.1:${port}`]), "TLS");
});

test.serial("everything passes nginx, which ends TLS, for a token and a key that were made for it", async (t) => {
  const address = `localhost:${(await nginx(t)).port}`;
  const { env } = await useWholeRoute(t, server, { flags: ["--ingress", address], env: TRUSTING });
  t.true((await runMuster(["dashboard"], { env })).stdout.startsWith(`https://${address}/#login=`));
});

test.serial("a large input and output pass nginx with its default limit on a body", async (t) => {
  const { port } = await nginx(t, server.httpPort, { "client_max_body_size 0;": "" });
  await useWholeRoute(t, server, { flags: ["--ingress", `localhost:${port}`], env: TRUSTING, fileBytes: 24 << 20 });
});

test.serial("a pinned host or key never accepts an ingress, though the system trusts it", async (t) => {
  const address = `localhost:${(await nginx(t)).port}`;
  const env = { ...TRUSTING, NODE_EXTRA_CA_CERTS: cert, NODE_TLS_REJECT_UNAUTHORIZED: "0" };
  const profile = JSON.stringify({ ...server.admin.profile, urls: [`wss://${address}/mqtt`] });
  const refused = await runMuster(["status", "--profile", profile], { env });
  t.regex(refused.stderr, /no valid certificate from the trusted CA.*--ingress/s);

  const host = newMachine(t, env);
  await host.visit("--join", await joinString("--websocket", `localhost:${server.httpPort}`));
  t.regex(
    (await host.run("--join", await joinString("--ingress", address))).stderr,
    /an ingress that it has no reason/,
  );
  t.regex(host.identity().server.urls.join(), /^wss:/);
});

test.serial("an agent trusts no CA while SSL_CERT_FILE is missing, and follows that file as it changes", async (t) => {
  const store = join(tempDir(), "store.pem");
  const ingress = `localhost:${(await nginx(t)).port}`;
  const agent = newMachine(t, { SSL_CERT_FILE: store }).start("--join", await joinString("--ingress", ingress));
  await agent.waitFor("Correct SSL_CERT_FILE");
  copyFileSync(join(server.dataDir, "ca.pem"), store);
  await agent.waitFor("no certificate that this system trusts");
  copyFileSync(cert, store);
  t.truthy(await agent.online());
});

test.serial("`agent doctor` names the hop that fails", async (t) => {
  const closed = await freePort();
  const [proxy, ingress, broken] = await Promise.all([tinyproxy(t, server.httpPort), nginx(t), nginx(t, closed)]);
  const direct = ["--websocket", `127.0.0.1:${server.httpPort}`];
  const through = (login: string) => ({ HTTPS_PROXY: `${login}127.0.0.1:${proxy.port}` });
  const cases: [string, string[], Record<string, string>?][] = [
    // A label this long is refused before any resolver is asked.
    ["DNS", ["--websocket", `${"x".repeat(70)}.invalid:443`]],
    ["TCP", ["--websocket", `127.0.0.1:${closed}`]],
    ["proxy", direct, { HTTPS_PROXY: `http://127.0.0.1:${closed}` }],
    ["proxy", ["--websocket", `127.0.0.1:${server.port}`], through("ann:s3-cret@")],
    ["proxy login", direct, through("ann:wrong-word@")],
    ["none", direct, { ...through(""), NO_PROXY: "127.0.0.0/8" }],
    ["TLS", ["--ingress", `localhost:${ingress.port}`]],
    ["TLS", ["--ingress", `127.0.0.1:${ingress.port}`], TRUSTING],
    ["ingress", ["--ingress", `localhost:${broken.port}`], TRUSTING],
  ];
  for (const [hop, flags, env] of cases) t.is(await failingHop(t, flags, env), hop, flags.join(" "));
});

test.serial("`agent install` gives the service its proxy, in a file that only root reads", async (t) => {
  const root = tempDir();
  const env = { HTTPS_PROXY: 'http://ann:a$"b@proxy.example:3128', no_proxy: "lab.internal" };
  t.is((await runMuster(["agent", "install", "--root", root], { env })).code, 0);
  t.is((await runMuster(["agent", "install", "--root", root])).code, 0);
  const path = join(root, "etc/muster/proxy.env");
  t.is(readFileSync(path, "utf8"), 'HTTPS_PROXY="http://ann:a\\$\\"b@proxy.example:3128"\nNO_PROXY="lab.internal"\n');
  t.is(statSync(path).mode & 0o777, 0o600);
  t.regex(
    readFileSync(join(root, "etc/systemd/system/muster-agent.service"), "utf8"),
    /^EnvironmentFile=.*proxy.env$/m,
  );
});
