import test from "ava";
import fc from "fast-check";
import { pino } from "pino";
import { loadConfig } from "../../../agent/config/load.ts";
import { DeviceEnrollment } from "../../../agent/devices/enrollment.ts";
import { Inventory } from "../../../agent/devices/inventory.ts";

const SOCKETS = 5;
const log = pino({ level: "silent" });
const config = await loadConfig(undefined);

const usbIds = (ids, kind, serial?) => ({ vendor: ids.slice(0, 4), product: ids.slice(5), kind, serial });
const rom = usbIds("2e8a:0003", "bootrom", "E0C9125B0D9B");
const boards = [
  { unique: true, usual: usbIds("0403:6001", "serial", "A") },
  { unique: true, usual: usbIds("0403:6001", "serial", "B") },
  { unique: true, usual: usbIds("2e8a:000a", "acm", "P"), loader: rom },
  { unique: true, usual: usbIds("2e8a:000a", "acm", "Q"), loader: rom },
  { unique: true, usual: usbIds("0483:5740", "acm", "S"), loader: usbIds("0483:df11", "dfu", "SHARED") },
  { unique: true, usual: usbIds("0483:5740", "acm", "T"), loader: usbIds("0483:df11", "dfu", "SHARED") },
  ...Array(3).fill({ usual: usbIds("0403:6001", "serial", "SAME") }),
  ...Array(2).fill({ usual: usbIds("1a86:7523", "serial") }),
  ...Array(2).fill({ usual: usbIds("10c4:ea60", "serial", "0001") }),
].map((board, number) => ({ ...board, number }));

const socket = fc.nat(SOCKETS - 1);
const handling = fc.oneof(
  { weight: 2, arbitrary: fc.record({ socket, board: fc.nat(boards.length - 1) }) },
  { weight: 1, arbitrary: fc.record({ socket }) },
);
/** Several things can happen between two scans, and more while the agent is down. */
const step = fc.record({
  handlings: fc.array(handling, { maxLength: 3 }),
  restart: fc.option(fc.constantFrom("intact", "lost", "old"), { freq: 2 }),
  flash: fc.option(socket, { freq: 2 }),
});

/** The agent's real inventory and enrollment, between hardware and a server that are both plain maps. */
function newWorld() {
  const sockets = new Map();
  const stored = new Map();
  const caches = [[]];
  let address = 0;
  const connection = {
    async request(operation, fields) {
      if (operation === "devices/list") return { items: [...stored.values()], cursor: null };
      const device_id = stored.get(fields.local_ref)?.device_id ?? `id${stored.size}`;
      stored.set(fields.local_ref, { ...JSON.parse(JSON.stringify(fields)), device_id });
      return { device_id };
    },
  };
  const platform = {
    devRoot: "/nowhere",
    usb: { scan: async () => [...sockets.values()], isUnchanged: async () => false },
  };
  let inventory;
  let enrollment;
  return {
    sockets,
    stored,
    put(at, board, as = board.usual) {
      sockets.set(at, { ...as, board, usbPort: `hc-${at}`, busPath: `1-${at}`, address: ++address, ttys: {} });
    },
    async restart(cache) {
      await inventory?.stop();
      const cached = { intact: caches.at(-1), lost: [], old: caches[caches.length >> 1] }[cache];
      inventory = new Inventory(platform, config, cached, log, () => {});
      enrollment = new DeviceEnrollment(inventory, cached, log, () => {});
    },
    /** For each attached piece of hardware, the fleet devices that claim to be it. */
    async sync() {
      await inventory.rescan();
      await enrollment.enroll(connection);
      caches.push(JSON.parse(JSON.stringify(inventory.known)));
      const devices = [...inventory.devices].map(([ref, device]) => ({ id: enrollment.ids.get(ref), device }));
      return new Map(
        [...sockets.values()].map((usb) => [usb, devices.filter(({ device }) => device.resolved.parts[0].usb === usb)]),
      );
    },
    stop: () => inventory.stop(),
  };
}

test("whatever is plugged, flashed, restarted or lost, attached devices never share an id and unique ones keep theirs", async (t) => {
  const property = fc.asyncProperty(fc.array(step, { minLength: 5, maxLength: 40, size: "max" }), async (steps) => {
    const world = newWorld();
    const idOfBoard = new Map();
    const boardOfId = new Map();
    const idWhilePlugged = new Map();
    const expectSame = (seen, key, value, what) => {
      if ((seen.get(key) ?? value) !== value) throw new Error(`${what}: ${seen.get(key)} became ${value}`);
      seen.set(key, value);
    };
    async function check() {
      const claims = await world.sync();
      const ids = [...claims].map(([usb, claimants]) => {
        const id = claimants[0]?.id;
        if (claimants.length !== 1 || !id) throw new Error(`${claimants.length} devices for ${usb.usbPort}`);
        expectSame(idWhilePlugged, usb, id, "the id of a device that stayed plugged in");
        if (usb.board.unique) expectSame(idOfBoard, usb.board.number, id, "a unique board's id");
        expectSame(boardOfId, id, usb.board.usual.serial ?? "none", "the serial behind an id");
        return id;
      });
      if (new Set(ids).size !== ids.length) throw new Error(`shared ids: ${ids}`);
      return claims;
    }

    await world.restart("lost");
    try {
      for (const { handlings, restart, flash } of steps) {
        if (restart) await world.restart(restart);
        for (const { socket, board } of handlings) {
          for (const [at, usb] of world.sockets)
            if (at === socket || usb.board.number === board) world.sockets.delete(at);
          if (board !== undefined) world.put(socket, boards[board]);
        }
        const claims = await check();
        const target = world.sockets.get(flash);
        if (!target?.board.loader) continue;
        const hold = claims.get(target)[0].device.acquire();
        for (const mode of [target.board.loader, target.board.usual]) {
          world.put(flash, target.board, mode);
          await check();
        }
        await hold.release();
      }
    } finally {
      await world.stop();
    }
  });
  await t.notThrowsAsync(fc.assert(property, { seed: 20_270_102, numRuns: 200 }));
});
