import { once } from "node:events";
import { createServer } from "node:http";

const PORT = 2080;
const LOGIN = `Basic ${btoa("admin:example")}`;
const CHALLENGE = { "www-authenticate": 'Basic realm="PDU"' };

/** A switched power strip. `POST /outlets/N/on` and `/off` switch a board, and `GET /outlets/N` gives its state. */
export async function startPdu(ip, boards) {
  const server = createServer(async (request, response) => {
    const [, outlet, change] = /^\/outlets\/(\d+)(?:\/(on|off))?$/.exec(request.url) ?? [];
    const board = boards[outlet - 1];
    if (request.headers.authorization !== LOGIN) return response.writeHead(401, CHALLENGE).end("Wrong password\n");
    if (!board) return response.writeHead(404).end("No such outlet\n");
    if (request.method !== (change ? "POST" : "GET")) return response.writeHead(405).end("Wrong method\n");
    if (change === "on") board.powerOn();
    if (change === "off") await board.powerOff();
    response.end(board.isOn ? "on\n" : "off\n");
  });
  await once(server.listen(PORT, ip), "listening");
}
