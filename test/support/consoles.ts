import { once } from "node:events";
import { existsSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { WebSocket } from "ws";
import { connect } from "../../client/index.ts";
import { STREAM_PATH } from "../../schemas/protocol/stream-constants.ts";
import { spawnProgram, tempDir, until } from "./process.ts";
import { fileWith } from "./real-host.ts";

export const RESERVE = { name: "reserve", builtin: "reserve" };

/** If another test has taken the name, it is numbered. */
export async function newKey(t, server, wanted, role = "runner", terms = {}) {
  const create = (name, next) =>
    server.admin.request("keys/create", { name, role, ...terms }).catch((error) => {
      if (error.code !== "conflict") throw error;
      return create(`${wanted}-${next}`, next + 1);
    });
  const { key, profile: issued } = await create(wanted, 2);
  const profile = { ...issued, urls: [server.controllerUrl] };
  const client = await connect(profile);
  t.teardown(() => client.close());
  const profilePath = join(tempDir(), "profile.json");
  writeFileSync(profilePath, JSON.stringify(profile));
  return { id: key.key_id, name: key.name, client, profile, profilePath };
}

/** Gathers all that a console gives. */
export async function watched(reservation, options = {}) {
  const notices = [];
  const chunks = [];
  const serial = await reservation.console({ onNotice: (notice) => notices.push(notice), ...options });
  serial.on("data", (data) => chunks.push(data));
  const closed = new Promise((resolve) => serial.once("close", () => resolve(serial.errored)));
  const bytes = () => Buffer.concat(chunks);
  const length = () => chunks.reduce((sum, chunk) => sum + chunk.length, 0);
  return { serial, notices, closed, bytes, length, text: () => String(bytes()) };
}

/** A WebSocket as a browser would open it, which has sent one message. */
export async function rawStream(server, hello) {
  const socket = new WebSocket(`ws://127.0.0.1:${server.httpPort}${STREAM_PATH}`);
  const messages = [];
  socket.on("message", (data, binary) => messages.push(binary ? data.subarray(8) : JSON.parse(String(data))));
  await once(socket, "open");
  socket.send(typeof hello === "string" ? hello : JSON.stringify(hello));
  const closed = once(socket, "close").then(() => messages.at(-1));
  return { socket, messages, closed };
}

/** A real pty, with a shell script as the board at its far end. */
export async function newPty(t, script) {
  const path = join(tempDir(), "pty");
  const socat = spawnProgram("socat", ["-b", "2048", `PTY,link=${path},rawer`, `EXEC:sh ${fileWith(script)}`]);
  t.teardown(() => socat.stop());
  await until(() => existsSync(path));
  return path;
}
