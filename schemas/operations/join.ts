import { z } from "zod";
import { hostState } from "../entities/fleet.ts";
import { id, labels, name, opaque, printable, secret } from "../fields.ts";
import type { Operations } from "./define.ts";

const registration = z.object({
  instance_id: opaque(8, 128).describe("Random, made once by the host, and saved before it is first sent."),
  secret: secret.describe("Random, made by the host, and saved before it is first sent."),
  name: name.optional(),
  labels: labels.optional(),
  hostname: printable(1, 253).optional(),
  hardware_serial: printable(1, 128).optional(),
});

const admission = z.object({ host_id: id, state: hostState });

export const joinOperations = {
  enroll: {
    summary: "Join with a one-time token. An identical retry gets the same host, even after the token has expired.",
    request: registration.extend({ token: opaque(1, 256) }),
    result: admission,
  },
  register: {
    summary: "Join without a token. By default the host is pending until an operator approves it.",
    request: registration,
    result: admission,
  },
} as const satisfies Operations;
