import { EventEmitter } from "node:events";
import { mock } from "node:test";
import test from "ava";
import fc from "fast-check";
import { generate } from "mqtt-packet";
import { PacketGuard } from "../../broker/packet-guard.ts";
import { limits } from "../../schemas/limits.ts";
import { socketKey, UnauthenticatedSockets } from "../../system/unauthenticated-sockets.ts";

const CONNECT = generate({ cmd: "connect", clientId: "a" });
const LIMIT = 20_000;
/** A PUBLISH with this remaining length, whose body would pass for huge lengths if it were read as headers. */
const publishOf = (length) => generate({ cmd: "publish", topic: "t", payload: Buffer.alloc(length - 3, 0xff) });

test("the packet guard refuses exactly the streams with an oversize packet, wherever their chunks end", (t) => {
  const length = fc.oneof(
    fc.integer({ min: 3, max: 300 }),
    fc.constantFrom(127, 128, 16_383, 16_384, LIMIT, LIMIT + 1),
  );
  const chunkSizes = fc.array(fc.oneof(fc.integer({ min: 1, max: 4 }), fc.integer({ min: 1, max: 40_000 })), {
    minLength: 1,
  });
  const property = fc.property(fc.array(length, { maxLength: 6 }), chunkSizes, (lengths, sizes) => {
    const stream = Buffer.concat([
      CONNECT,
      ...lengths.flatMap((each) => [publishOf(each), generate({ cmd: "pingreq" })]),
    ]);
    const guard = Object.assign(new PacketGuard(), { publishBytes: LIMIT });
    let allowed = true;
    for (let position = 0, index = 0; allowed && position < stream.length; index++) {
      const end = position + sizes[index % sizes.length];
      allowed = guard.allows(stream.subarray(position, end));
      position = end;
    }
    return allowed === lengths.every((each) => each <= LIMIT);
  });
  t.notThrows(() => fc.assert(property, { seed: 1, numRuns: 300 }));
});

test("the packet guard refuses a length that never ends", (t) => {
  t.false(new PacketGuard().allows(Buffer.from([0x10, 0x80, 0x80, 0x80, 0x80, 0])));
});

test.serial("unproved connections are bounded: the oldest makes room, and all but the verified time out", (t) => {
  mock.timers.enable({ apis: ["setTimeout"] });
  t.teardown(() => mock.timers.reset());
  const unauthenticated = new UnauthenticatedSockets(limits.joinConnectionMs);
  const dropped = [];
  const sockets = Array.from({ length: limits.anonymousConnections + 1 }, (_, remotePort) =>
    Object.assign(new EventEmitter(), { remotePort, destroy: () => dropped.push(remotePort) }),
  );
  for (const socket of sockets) unauthenticated.add(socket);
  unauthenticated.forget(socketKey(sockets[1]));
  mock.timers.tick(limits.joinConnectionMs - 1);
  t.deepEqual(dropped, [0]);
  mock.timers.tick(1);
  t.is(dropped.length, sockets.length - 1);
  t.false(dropped.includes(1));
});
