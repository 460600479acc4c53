import { EventEmitter, once } from "node:events";
import { sendOrDrop, startProgram } from "./programs.js";

const U_BOOT = "/usr/lib/u-boot/qemu_arm/u-boot.bin";
const FIRST_UART_FD = 3;

/** A board is on while its QEMU runs. It emits each UART's output under that UART's name. */
class Board extends EventEmitter {
  #qemu;

  constructor(name, uarts, args, images) {
    super();
    Object.assign(this, { name, uarts, args, images });
  }

  get isOn() {
    return this.#qemu !== undefined;
  }

  powerOn() {
    if (this.#qemu) return;
    const serial = this.uarts.flatMap((uart, index) => [
      ...["-chardev", `socket,id=${uart},fd=${FIRST_UART_FD + index}`],
      ...["-serial", `chardev:${uart}`],
    ]);
    this.#qemu = startProgram(["qemu-system-arm", "-nodefaults", "-display", "none", ...serial, ...this.args], {
      cwd: this.images,
      stdio: ["ignore", "ignore", "pipe", ...this.uarts.map(() => "pipe")],
    });
    for (const uart of this.uarts) {
      this.#socket(uart)
        .on("data", (bytes) => this.emit(uart, bytes))
        // Input that the board had not read when it lost power resets the socket.
        .on("error", ({ code, message }) => ["ECONNRESET", "EPIPE"].includes(code) || console.error(message));
    }
    let complaints = "";
    this.#qemu.stderr.on("data", (text) => {
      complaints = `${complaints}${text}`.slice(-2000);
    });
    this.#qemu.on("close", (code) => {
      this.#qemu = undefined;
      if (code) console.error(`${this.name} has failed: ${complaints}`);
    });
  }

  async powerOff() {
    this.#qemu?.kill("SIGKILL");
    if (this.#qemu) await once(this.#qemu, "close");
  }

  write(uart, bytes) {
    sendOrDrop(this.#socket(uart), bytes);
  }

  #socket(uart) {
    return this.#qemu?.stdio[FIRST_UART_FD + this.uarts.indexOf(uart)];
  }
}

/** With `restrict`, the board can be reached at its address, but can reach nothing itself. */
function linuxBoard(name, ip, images) {
  const args = [
    ...["-machine", "virt,highmem=off", "-m", "256", "-bios", U_BOOT],
    ...["-drive", "if=pflash,unit=1,format=raw,readonly=on,file=u-boot-env.img"],
    ...["-kernel", "debian/vmlinuz", "-initrd", "initrd", "-append", `console=ttyAMA0 hostname=${name}`],
    ...["-netdev", `user,id=lan,restrict=on,hostfwd=tcp:${ip}:2022-:22,hostfwd=tcp:${ip}:2080-:80`],
    ...["-device", "virtio-net-device,netdev=lan"],
  ];
  return new Board(name, ["console"], args, images);
}

/** QEMU's GDB stub stands for a debug probe on the network. */
function cortexBoard(name, ip, images) {
  const args = ["-machine", "mps2-an385", "-kernel", "firmware.elf", "-gdb", `tcp:${ip}:2331`];
  return new Board(name, ["console", "link"], args, images);
}

/** The boards, in the order of their outlets and of their ports on the terminal server. */
export function createBoards(network, images) {
  const one = cortexBoard("mcu-1", `${network}.21`, images);
  const two = cortexBoard("mcu-2", `${network}.22`, images);
  one.on("link", (bytes) => two.write("link", bytes));
  two.on("link", (bytes) => one.write("link", bytes));
  return [linuxBoard("linux-1", `${network}.11`, images), linuxBoard("linux-2", `${network}.12`, images), one, two];
}
