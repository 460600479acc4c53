// A Debian 13 machine under QEMU, with a real kernel, systemd, udev and USB stack.
import { once } from "node:events";
import { connect } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { finished, freePort, spawnProgram, tempDir, until } from "../support/process.ts";
import { fetchPlatform } from "./platform.ts";

/** Where the guest finds the server. It can reach nothing else. */
export const SERVER_ADDRESS = "10.0.2.100";
/** The processor is emulated. */
export const PATIENCE_MS = 600_000;

export async function startGuest(serverPort: number) {
  const [image, folder, sshPort] = [await fetchPlatform("guest"), tempDir(), await freePort()];
  const toServer = `guestfwd=tcp:${SERVER_ADDRESS}:${serverPort}-cmd:socat - TCP:127.0.0.1:${serverPort}`;
  const options = {
    accel: "tcg",
    cpu: "Nehalem",
    m: "1536",
    display: "none",
    serial: "stdio",
    qmp: `unix:${join(folder, "qmp")},server=on,wait=off`,
    kernel: join(image, "kernel"),
    initrd: join(image, "initrd"),
    append: "root=/dev/vda rw console=ttyS0 quiet",
    drive: `file=${join(image, "disk.img")},format=raw,if=virtio,snapshot=on`,
    netdev: `user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:${sshPort}-:22,${toServer}`,
  };
  const qemu = spawnProgram("qemu-system-x86_64", [
    "-nodefaults",
    ...Object.entries(options).flatMap(([name, value]) => [`-${name}`, value]),
    ...["-device", "virtio-net-pci,netdev=net,romfile=", "-device", "qemu-xhci"],
  ]);

  const sshOptions = [
    "StrictHostKeyChecking=no",
    "UserKnownHostsFile=/dev/null",
    "LogLevel=error",
    "ConnectTimeout=20",
  ];
  const ssh = ["-F", "none", "-i", join(image, "key"), "-p", `${sshPort}`, ...sshOptions.map((each) => `-o${each}`)];
  const run = (command: string) => finished(spawnProgram("ssh", [...ssh, "root@127.0.0.1", command]));
  /** What the command prints. It must succeed. */
  async function sh(command: string) {
    const { code, stdout, stderr } = await run(command);
    if (code !== 0) throw new Error(`${command} ended with ${code}:\n${stdout}${stderr}`);
    return stdout.trim();
  }
  const bootId = async () => {
    if (qemu.child.exitCode !== null) throw new Error(`QEMU has ended: ${qemu.output()}`);
    return (await run("cat /proc/sys/kernel/random/boot_id")).stdout;
  };

  async function monitor(execute: string, parameters = {}) {
    const socket = connect(join(folder, "qmp"));
    await once(socket, "connect");
    socket.write(`{"execute":"qmp_capabilities"}${JSON.stringify({ execute, arguments: parameters, id: 1 })}`);
    for await (const line of createInterface(socket)) {
      const { id, error } = JSON.parse(line);
      if (id !== 1) continue;
      socket.destroy();
      if (error) throw new Error(`${execute}: ${error.desc}`);
      return;
    }
  }

  await until(bootId, "the guest to boot", PATIENCE_MS);
  let adapters = 0;
  return {
    run,
    sh,
    stop: () => qemu.stop("SIGKILL"),
    /** Plugs in an FTDI adapter, whose board sends back what it gets. Resolves with a function that unplugs it. */
    async plug(serial: string, port: number) {
      const id = `adapter${++adapters}`;
      const path = join(folder, id);
      const addr = { type: "unix", data: { path } };
      await monitor("chardev-add", { id, backend: { type: "socket", data: { addr, server: true, wait: false } } });
      const board = connect(path).unref();
      board.pipe(board);
      await monitor("device_add", {
        driver: "usb-serial",
        id,
        chardev: id,
        serial,
        port: `${port}`,
        "always-plugged": true,
      });
      return () => monitor("device_del", { id });
    },
    /** As a power cut would, this loses whatever is not on the disk. */
    cutPower: () => monitor("system_reset"),
    /** Does something that restarts the guest, and waits until it is back. */
    async restartBy(action: () => Promise<unknown>) {
      const before = await bootId();
      await action();
      await until(async () => ![before, ""].includes(await bootId()), "the guest to boot again", PATIENCE_MS);
    },
  };
}
