// Starts the example lab, and then `muster up` with this command's arguments. See docs/example-lab.md.
import { spawnSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { homedir, tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { createBoards } from "./boards.js";
import { startPdu } from "./pdu.js";
import { startProgram } from "./programs.js";
import { startTerminalServer } from "./terminal-server.js";

/** Each Debian package, with one of its files. */
const PACKAGES = {
  "binutils-arm-none-eabi": "/usr/bin/arm-none-eabi-as",
  cpio: "/bin/cpio",
  "dropbear-bin": "/usr/bin/dropbearkey",
  "gdb-multiarch": "/usr/bin/gdb-multiarch",
  "openssh-client": "/usr/bin/ssh",
  "qemu-system-arm": "/usr/bin/qemu-system-arm",
  ser2net: "/usr/sbin/ser2net",
  socat: "/usr/bin/socat",
  "u-boot-qemu": "/usr/lib/u-boot/qemu_arm/u-boot.bin",
  "u-boot-tools": "/usr/bin/mkenvimage",
};
const DEFAULT_NETWORK = "127.0.10";

const here = (path) => fileURLToPath(new URL(path, import.meta.url));
const network = process.env.LAB_NETWORK || DEFAULT_NETWORK;
const images = join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "muster-lab");

function fail(message) {
  console.error(message);
  process.exit(1);
}

/** A config of this folder or, on another network, a copy in `folder` with that network's addresses. */
function configFile(name, folder) {
  if (network === DEFAULT_NETWORK) return here(name);
  writeFileSync(join(folder, name), readFileSync(here(name), "utf8").replaceAll(`${DEFAULT_NETWORK}.`, `${network}.`));
  return join(folder, name);
}

if (!/^127(\.(1?\d?\d|2[0-4]\d|25[0-5])){2}$/.test(network)) {
  fail("LAB_NETWORK must be the first three numbers of a loopback address, such as 127.0.11.");
}
const missing = Object.keys(PACKAGES).filter((name) => !existsSync(PACKAGES[name]));
if (missing.length > 0) {
  fail(`The lab needs more Debian packages:\n  sudo apt-get install --no-install-recommends ${missing.join(" ")}`);
}
if (spawnSync("sh", [here("build.sh"), images], { stdio: "inherit" }).status !== 0) {
  fail(`Cannot build the boards' images in ${images}. The cause is above.`);
}

const folder = mkdtempSync(join(tmpdir(), "muster-lab-"));
process.on("exit", () => rmSync(folder, { recursive: true, force: true }));
let muster;
for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) {
  process.on(signal, () => (muster ? muster.kill("SIGTERM") : process.exit(1)));
}

const boards = createBoards(network, images);
await startPdu(`${network}.2`, boards).catch(({ message }) =>
  fail(`Cannot start the PDU: ${message}\nIf another lab is running, stop it, or give this one another LAB_NETWORK.`),
);
await startTerminalServer(`${network}.3`, boards, configFile("ser2net.yaml", folder), folder);

const up = [here("../../dist/cli/main.js"), "up", "--config", configFile("agent.yaml", folder)];
muster = startProgram([process.execPath, ...up, ...process.argv.slice(2)], {
  signal: "TERM",
  stdio: ["ignore", "inherit", "inherit"],
});
const [code] = await once(muster, "exit");
process.exit(code ?? 1);
