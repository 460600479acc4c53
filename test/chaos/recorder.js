import { syncBuiltinESMExports } from "node:module";
import tls from "node:tls";

const FIELDS = "instance_id token local_ref host_id task_id lease_id idempotency_key outcome cause exit_code".split(
  " ",
);
const RESULTS = "host_id device_id task_id assignment".split(" ");
/** A process that was held up for this long fires its timers together, whatever they were set to. */
const STALL_MS = 1000;

/** Milliseconds on the monotonic clock, which all processes share and no fault touches. */
export const now = () => Number(process.hrtime.bigint()) / 1e6;

const only = (names, object) => Object.fromEntries(names.map((name) => [name, object[name]]));

/**
 * Listens in on every connection that this process makes with Muster's client. `write` gets each attempt to connect,
 * request and close: who, where, when it was `sent`, when it `ended`, and its `code`. No reply at all is `silence`.
 */
export function record(Connection, write) {
  const { open } = Connection;
  const { request } = Connection.prototype;
  const origins = new WeakMap();
  let [links, tickedAt, stalledUntil] = [0, now(), 0];
  setInterval(() => {
    if (now() - tickedAt > STALL_MS) stalledUntil = now();
    tickedAt = now();
  }, 100).unref();

  // Handshakes queue for the processor, which would spread out even a burst. So the moment of dialling is noted.
  const { connect } = tls;
  const dials = new WeakMap();
  tls.connect = (...args) => {
    const socket = connect(...args);
    dials.set(socket, { dialled: now(), stalled: now() - stalledUntil < STALL_MS / 4 });
    return socket;
  };
  syncBuiltinESMExports();

  Connection.open = async (options) => {
    const origin = { who: options.credential?.id, url: options.url, link: `${process.pid} ${links++}` };
    const entry = { ...origin, op: "connect", sent: now(), ...dials.get(options.socket) };
    try {
      const connection = await open.call(Connection, options);
      origins.set(connection, origin);
      write({ ...entry, ended: now(), code: "ok" });
      void connection.closed.then(() => write({ ...origin, op: "close", ended: now() }));
      return connection;
    } catch (error) {
      write({ ...entry, ended: now(), code: error.reason ?? "silence" });
      throw error;
    }
  };

  Connection.prototype.request = async function (op, fields, timeoutMs) {
    const entry = { ...origins.get(this), op, fields: only(FIELDS, fields), sent: now() };
    try {
      const result = await request.call(this, op, fields, timeoutMs);
      write({ ...entry, ended: now(), code: "ok", result: only(RESULTS, result), wall: Date.now() });
      return result;
    } catch (error) {
      const answered = this.open && !error.message.includes("did not answer");
      write({ ...entry, ended: now(), code: answered ? error.code : "silence" });
      throw error;
    }
  };
}
