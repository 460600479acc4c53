import { existsSync, mkdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { tempDir } from "./process.ts";

export const CONTROLLER = "0000:00:05.0";

const uart = (driver, ports = 1) => ({ code: "ff:ff:ff", driver, ports });
const acm = [{ code: "02:02:01", driver: "cdc_acm", acm: true }, { code: "0a:00:00" }];
const disk = { code: "08:06:50", driver: "usb-storage" };
const model = (ids, name, interfaces) => (serial?) => ({ ids, name, serial, interfaces });

/** Hardware to plug in. Each takes a serial number. */
export const hardware = {
  ft232: model("0403:6001", "FT232R USB UART", [uart("ftdi_sio")]),
  ft4232: model("0403:6011", "Quad RS232-HS", Array(4).fill(uart("ftdi_sio"))),
  mos7840: model("9710:7840", undefined, [uart("mos7840", 4)]),
  ch340: model("1a86:7523", "USB Serial", [uart("ch341")]),
  cp2102: model("10c4:ea60", "CP2102 USB to UART Bridge Controller", [uart("cp210x")]),
  pico: model("2e8a:000a", "Pico", acm),
  picoRom: () => model("2e8a:0003", "RP2 Boot", [disk, { code: "ff:00:00" }])("E0C9125B0D9B"),
  stm32: model("0483:5740", "STM32 Virtual ComPort", acm),
  stm32Dfu: model("0483:df11", "STM32  BOOTLOADER", [{ code: "fe:01:02" }]),
  teensy: model("16c0:0483", "USB Serial", acm),
  teensyLoader: model("16c0:0478", undefined, [{ code: "03:00:00", driver: "usbhid" }]),
  stLink: model("0483:3748", "STM32 STLink", [{ code: "ff:ff:ff" }]),
  dapProbe: model("c251:f001", "Debugger", [{ code: "03:00:00", name: "CMSIS-DAP v1" }]),
  phone: model("18d1:4ee7", "Pixel", [{ code: "ff:42:01" }]),
  fastboot: model("18d1:4ee0", "Android", [{ code: "ff:42:03" }]),
  relay: model("16c0:05df", "USBRelay2", [{ code: "03:00:00", driver: "usbhid" }]),
  hub: model("0409:55aa", "Hub", [{ code: "09:00:00", driver: "hub" }]),
  keyboard: model("046d:c31c", "Keyboard", [{ code: "03:01:01", driver: "usbhid" }]),
  disk: model("0781:5581", "Ultra", [disk]),
  rndis: model("0525:a4a2", "Ethernet Gadget", [{ code: "02:02:ff", driver: "rndis_host" }, { code: "0a:00:00" }]),
  modem: model("2c7c:0125", "EC25", [uart("option"), uart("option"), { code: "ff:ff:ff", driver: "qmi_wwan" }]),
  webcam: model("04f2:b6dd", "Camera", [{ code: "0e:01:00" }, { code: "fe:01:01" }]),
};

function write(path, content) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, content);
}

function link(path, target) {
  mkdirSync(dirname(path), { recursive: true });
  symlinkSync(target, path);
}

/** A /sys and a /dev in a folder, laid out like the capture in test/fixtures, with hot-plug. */
export function fakeMachine() {
  const root = tempDir();
  const [sys, dev] = [join(root, "sys"), join(root, "dev")];
  const listing = join(sys, "bus/usb/devices");
  for (const folder of [listing, join(sys, "class/tty"), dev]) mkdirSync(folder, { recursive: true });
  const plugged = new Map();
  let lastAddress = 1;
  let events = 0;
  const countEvent = () => write(join(sys, "kernel/uevent_seqnum"), `${++events}\n`);
  countEvent();

  /** Like the kernel, it gives out the lowest free number. */
  function freeTty(prefix) {
    for (let number = 0; ; number++) if (!existsSync(join(dev, prefix + number))) return prefix + number;
  }

  return {
    root,
    dev,
    listing,
    env: { MUSTER_SYSFS_ROOT: sys, MUSTER_DEV_ROOT: dev },

    /** `chain` is the socket's port numbers, such as 8.2. `wires` are the ptys that its ttys lead to. */
    plug(chain, { ids, name, serial, interfaces }, options = {}) {
      const { bus = 1, controller = `pci0000:00/${CONTROLLER}`, wires = [], attributes = {}, peer } = options;
      const kernelName = `${bus}-${chain}`;
      const hubs = chain.split(".").map((_, depth, all) => `${bus}-${all.slice(0, depth + 1).join(".")}`);
      const folder = join(sys, "devices", controller, `usb${bus}`, ...hubs);
      const address = ++lastAddress;
      const [idVendor, idProduct] = ids.split(":");
      const files = { idVendor, idProduct, serial, product: name, busnum: bus, devnum: address, devpath: chain };
      const defaults = { speed: 12, removable: "unknown", bDeviceClass: "00" };
      for (const [file, value] of Object.entries({ ...files, ...defaults, ...attributes })) {
        if (value !== undefined) write(join(folder, file), `${value}\n`);
      }
      if (peer) {
        mkdirSync(join(root, peer), { recursive: true });
        link(join(folder, "port/peer"), join(root, peer));
      }
      const node = join(dev, "bus/usb", ...[bus, address].map((number) => String(number).padStart(3, "0")));
      write(node, "");
      const device = { folder, node, ttys: [], address, made: [join(listing, kernelName), node, folder] };

      function addTty(prefix, place) {
        const tty = freeTty(prefix);
        const wire = wires[device.ttys.length];
        if (wire) link(join(dev, tty), wire);
        else write(join(dev, tty), "");
        write(join(place(tty), "tty", tty, "dev"), "188:0\n");
        link(join(sys, "class/tty", tty), join(place(tty), "tty", tty));
        device.ttys.push(join(dev, tty));
        device.made.push(join(dev, tty), join(sys, "class/tty", tty));
        return place(tty);
      }
      for (const [number, each] of interfaces.entries()) {
        const place = join(folder, `${kernelName}:1.${number}`);
        const codes = each.code.split(":");
        for (const [index, field] of ["Class", "SubClass", "Protocol"].entries()) {
          write(join(place, `bInterface${field}`), `${codes[index]}\n`);
        }
        if (each.name) write(join(place, "interface"), `${each.name}\n`);
        if (each.driver) link(join(place, "driver"), join(sys, "bus/usb/drivers", each.driver));
        if (each.acm) addTty("ttyACM", () => place);
        for (let port = 0; port < (each.ports ?? 0); port++) {
          const portFolder = addTty("ttyUSB", (tty) => join(place, tty));
          write(join(portFolder, "port_number"), `${port}\n`);
        }
      }
      link(join(listing, kernelName), relative(listing, folder));
      plugged.set(kernelName, device);
      countEvent();
      return device;
    },

    unplug(chain, bus = 1) {
      for (const path of plugged.get(`${bus}-${chain}`).made) rmSync(path, { recursive: true, force: true });
      plugged.delete(`${bus}-${chain}`);
      countEvent();
    },

    /** Lays down a tree that was captured from a real kernel. */
    load(fixture) {
      const { files, links } = JSON.parse(readFileSync(new URL(`../fixtures/${fixture}`, import.meta.url), "utf8"));
      for (const [path, content] of Object.entries(files)) write(join(sys, path), `${content}\n`);
      for (const [path, target] of Object.entries(links)) {
        link(join(sys, path), target);
        if (path.startsWith("class/tty/")) write(join(dev, path.slice("class/tty/".length)), "");
      }
      countEvent();
    },
  };
}
