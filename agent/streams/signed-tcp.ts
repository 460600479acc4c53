import { closeSync } from "node:fs";
import { Socket } from "node:net";
import { allocate, callAsync, cFunction, checked } from "../../system/libc.ts";

// TCP's MD5 option (RFC 2385), from linux/tcp.h. Linux drops every segment that is not signed with a socket's key,
// and any user may set one. Unlike a socket filter, it needs no privilege on any kernel.
const AF_INET = 2;
const AF_INET6 = 10;
const SOCK_STREAM = 1;
const SOCK_CLOEXEC = 0o2000000;
const IPPROTO_TCP = 6;
const TCP_SYNCNT = 7;
const TCP_MD5SIG_EXT = 32;
/** Offsets in struct tcp_md5sig, which starts with a peer's address. Its prefix length of 0 matches every peer. */
const MD5SIG = { flags: 128, keyLength: 130, key: 136, bytes: 216 };
const FLAG_PREFIX = 1;
/** Where an IPv6 address says that it stands for an IPv4 address. */
const V4_MAPPED_OFFSET = 18;

function setOption(socket: number, name: string, option: number, value: Buffer): void {
  const setsockopt = cFunction("int setsockopt(int, int, int, void *, unsigned int)");
  checked(name, setsockopt(socket, IPPROTO_TCP, option, value, value.length));
}

function addKey(socket: number, key: Buffer, family: number, mapped = false): void {
  const value = allocate(MD5SIG.bytes);
  value.writeUInt16LE(family, 0);
  if (mapped) value.writeUInt16LE(0xffff, V4_MAPPED_OFFSET);
  value.writeUInt8(FLAG_PREFIX, MD5SIG.flags);
  value.writeUInt16LE(key.length, MD5SIG.keyLength);
  key.copy(value, MD5SIG.key);
  setOption(socket, "TCP_MD5SIG", TCP_MD5SIG_EXT, value);
}

/** If the socket is bound to this port, only those who have the key can connect to it from now on. Says if it was. */
export function requireKeyOnPort(socket: number, port: number, key: Buffer): boolean {
  const [address, length] = [allocate(128), allocate(4)];
  length.writeUInt32LE(address.length);
  checked("getsockname", cFunction("int getsockname(int, void *, void *)")(socket, address, length));
  const family = address.readUInt16LE(0);
  if (![AF_INET, AF_INET6].includes(family) || address.readUInt16BE(2) !== port) return false;
  addKey(socket, key, family);
  if (family === AF_INET6) addKey(socket, key, family, true);
  return true;
}

/** Connects to a port of 127.0.0.1. A listener that lacks the key never answers, which gives ETIMEDOUT in seconds. */
export async function connectWithKey(port: number, key: Buffer): Promise<Socket> {
  const fd = checked("socket", cFunction("int socket(int, int, int)")(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  try {
    const [address, retries] = [allocate(16), allocate(4)];
    address.writeUInt16LE(AF_INET, 0);
    address.writeUInt16BE(port, 2);
    address.set([127, 0, 0, 1], 4);
    retries.writeInt32LE(1);
    setOption(fd, "TCP_SYNCNT", TCP_SYNCNT, retries);
    addKey(fd, key, AF_INET);
    await callAsync("connect", "int connect(int, void *, unsigned int)", fd, address, address.length);
    return new Socket({ fd, readable: true, writable: true, allowHalfOpen: true }).setNoDelay();
  } catch (error) {
    closeSync(fd);
    throw error;
  }
}
