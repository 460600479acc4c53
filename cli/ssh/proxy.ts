import type { WebSocket } from "ws";
import { openStream } from "../../client/console/open-stream.ts";
import { readMessage, sendMessage } from "../../client/console/stream-socket.ts";
import type { Controller } from "../../client/index.ts";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { NO_CLOSE_FRAME } from "../../schemas/protocol/stream-constants.ts";
import { onAbort } from "../../system/async.ts";

/** Resolves when the service has no more to send, or the output's reader has gone. */
function joinStandardStreams(socket: WebSocket): Promise<void> {
  const { stdin, stdout } = process;
  const sent = (): void => {
    if (socket.bufferedAmount < limits.streamWindowBytes) stdin.resume();
  };
  stdin.on("data", (data: Buffer) => {
    socket.send(data, sent);
    if (socket.bufferedAmount >= limits.streamWindowBytes) stdin.pause();
  });
  const endInput = (): void => sendMessage(socket, { type: "eof" });
  stdin.once("end", endInput).once("error", endInput);
  return new Promise<void>((resolve, reject) => {
    stdout.on("drain", () => socket.resume()).once("error", () => resolve());
    socket.on("message", (data: Buffer, binary) => {
      if (binary) return void (stdout.write(data) || socket.pause());
      const message = readMessage(data);
      if (message.type === "eof") resolve();
      if (message.type === "end") reject(new MusterError(message.code, message.message));
    });
    socket.once("close", (code) =>
      code === NO_CLOSE_FRAME ? reject(new MusterError("unavailable", "The connection was lost.")) : resolve(),
    );
  }).finally(() => {
    stdin.destroy();
    socket.terminate();
  });
}

/** Carries standard input and output to a service of the reserved device. ssh ends its ProxyCommand with a signal. */
export async function proxyTo(controller: Controller, id: string, name: string, signal: AbortSignal): Promise<void> {
  let joined: Promise<void> | undefined;
  const onReady = (socket: WebSocket): void => {
    joined = joinStandardStreams(socket);
    onAbort(signal, () => socket.terminate());
  };
  await openStream(controller, id, { type: "service", name }, onReady, signal);
  await joined;
}
