import { once } from "node:events";
import { connect, createServer } from "node:net";

/** Forwards a port on loopback to another, as a firewall would, and can be shut for a while. */
export async function startTunnel(t, targetPort) {
  const sockets = new Set();
  let open = true;
  const listener = createServer((near) => {
    if (!open) return void near.destroy();
    const far = connect(targetPort, "127.0.0.1");
    for (const [from, to] of [
      [near, far],
      [far, near],
    ]) {
      sockets.add(from.setNoDelay(true).on("error", () => {}));
      from.on("close", () => sockets.delete(from) && to.end()).pipe(to);
    }
  }).listen(0, "127.0.0.1");
  await once(listener, "listening");
  const shut = () => {
    open = false;
    for (const socket of sockets) socket.destroy();
  };
  t.teardown(() => {
    listener.close();
    shut();
  });
  return { port: listener.address().port, shut, reopen: () => (open = true) };
}
