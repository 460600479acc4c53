import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import type { TokenRecord, Tokens } from "../access/tokens.ts";
import type { LabelInheritance } from "../devices/label-inheritance.ts";
import { type HostRecord, type HostStore, hostLabels, refuseIfRevoked, relabelHost, stepHost } from "../model/host.ts";
import { hostLifecycle } from "../model/host-machine.ts";
import { selfAssigned } from "../model/labels.ts";
import { historyNote } from "../model/lifecycle.ts";
import { batched } from "../storage/batcher.ts";
import type { Change } from "../storage/entity.ts";
import { DuplicateKey } from "../storage/entity-store.ts";
import { digestOf, newId, sameDigest } from "../storage/ids.ts";
import { lookupOne } from "../storage/queries.ts";

export const registrationModes = ["approve", "open", "closed"] as const;
export type RegistrationMode = (typeof registrationModes)[number];

type JoinRequest = ValidRequest<"join", "register">;

function newHost(request: JoinRequest, address: string, admitted: boolean, token?: TokenRecord): HostRecord {
  const id = newId("h");
  const now = new Date();
  const layers = {
    own_labels: selfAssigned(request.labels),
    token_labels: token?.labels ?? {},
    operator_labels: {},
  };
  const cause = { cause: token ? `spent token ${token._id}` : `registered from ${address}`, by: id };
  return {
    _id: id,
    ...hostLifecycle.begin(token ? "enroll" : "register", cause, admitted ? { type: "approve" } : undefined),
    instance_id: request.instance_id,
    secret_digest: digestOf(request.secret),
    tokens: token && [token._id],
    name: request.name ?? request.hostname?.slice(0, limits.nameLength).toWellFormed() ?? id,
    hostname: request.hostname,
    hardware_serial: request.hardware_serial,
    address,
    ...layers,
    ...hostLabels(layers),
    admitted_at: admitted ? now : undefined,
    connection: 0,
    created_at: now,
    revision: 1,
  };
}

/** Lets a known instance through only with the secret that it enrolled with. */
function verified(host: HostRecord, { secret }: JoinRequest): HostRecord {
  refuseIfRevoked(host);
  if (sameDigest(host.secret_digest, digestOf(secret))) return host;
  throw new MusterError(
    "credential_mismatch",
    "This instance is already enrolled with another secret. If that secret is lost, ask an operator for a " +
      "recovery token (`muster token create --recover HOST`).",
  );
}

function spend(host: HostRecord, token: TokenRecord): Change<HostRecord> {
  return {
    tokens: [...(host.tokens ?? []), token._id],
    ...relabelHost(host, { token_labels: { ...host.token_labels, ...token.labels } }),
  };
}

/**
 * Joining with a token (`enroll`) or without (`register`). Each tries its one write first and lets the unique indexes
 * decide. Only if they refuse does it read, to learn whether this was a retry.
 */
export class HostEnrollment {
  readonly #hosts: HostStore;
  readonly #tokens: Tokens;
  readonly #inheritance: LabelInheritance;
  readonly #mode: RegistrationMode;
  readonly #findInstance: (instanceId: string) => Promise<HostRecord | undefined>;
  /** One batch at a time counts and then inserts, so a burst cannot overshoot the cap. */
  readonly #insertPending = batched(async (hosts: HostRecord[]) => {
    const room = limits.pendingHosts - (await this.#hosts.collection.countDocuments({ "state.admission": "pending" }));
    return Promise.all(hosts.map((host, index) => index < room && this.#hosts.insert(host)));
  });

  constructor(hosts: HostStore, tokens: Tokens, inheritance: LabelInheritance, mode: RegistrationMode) {
    this.#hosts = hosts;
    this.#tokens = tokens;
    this.#inheritance = inheritance;
    this.#mode = mode;
    this.#findInstance = lookupOne(hosts.collection, "instance_id");
  }

  async register(request: JoinRequest, address: string): Promise<HostRecord> {
    if (this.#mode !== "closed") {
      const host = newHost(request, address, this.#mode === "open");
      if (await (this.#mode === "open" ? this.#hosts.insert(host) : this.#insertPending(host))) return host;
    }
    const known = await this.#findInstance(request.instance_id);
    if (known) return verified(known, request);
    if (this.#mode === "closed") {
      throw new MusterError(
        "registration_closed",
        "This server admits hosts by token only. Ask an operator for a join string from `muster token create`.",
      );
    }
    throw new MusterError(
      "rate_limited",
      `${limits.pendingHosts} hosts are already waiting for approval. An operator must approve or revoke some; ` +
        "a host with a token can join meanwhile.",
      30_000,
    );
  }

  async enroll(request: JoinRequest, secretToken: string, address: string): Promise<HostRecord> {
    const token = await this.#tokens.findBySecret(secretToken);
    if (token && !token.recovers && token.expires_at > new Date()) {
      const host = newHost(request, address, true, token);
      if (await this.#hosts.insert(host)) return host;
    }
    for (;;) {
      try {
        return await this.#enrollExisting(request, token, address);
      } catch (error) {
        // Another request took the token or the instance id meanwhile. Neither is ever freed, so the next try is final.
        if (!(error instanceof DuplicateKey)) throw error;
      }
    }
  }

  /** Everything but a new host: a retry, a refusal, a pending host that has got a token, or a recovery. */
  async #enrollExisting(request: JoinRequest, token: TokenRecord | undefined, address: string): Promise<HostRecord> {
    const known = await this.#findInstance(request.instance_id);
    const recovering = token?.recovers !== undefined && (!known || known._id === token.recovers);
    if (known && !recovering) verified(known, request);
    if (!token) {
      throw new MusterError("invalid_token", "The server does not know this token. Check that it was copied whole.");
    }
    const use = await this.#tokens.useOf(token);
    if (use.state === "used") {
      const holder = await this.#hosts.get(use.by);
      if (holder.instance_id === request.instance_id) return verified(holder, request);
      throw new MusterError(
        "token_used",
        "Another machine has spent this token. Each needs its own: `muster token create`.",
      );
    }
    if (use.state !== "unused") {
      throw new MusterError("invalid_token", `This token is ${use.state}. Ask for another: \`muster token create\`.`);
    }
    if (recovering) return this.#recover(request, token, address);
    if (!known) throw new MusterError("unavailable", "Another join with this instance id got in between. Try again.");
    if (token.recovers) {
      throw new MusterError(
        "conflict",
        `This machine is already host ${known._id}. Run \`muster agent reset\` on it before it recovers another.`,
      );
    }
    // A host that is already admitted has no use for the token, which stays unspent.
    const approve = (host: HostRecord): Change<HostRecord> | undefined => {
      const step = stepHost(verified(host, request), "approve", {
        cause: `spent token ${token._id}`,
        by: host._id,
      });
      return step && { ...step, ...spend(host, token) };
    };
    return this.#inheritance.propagate(await this.#hosts.update(known._id, approve));
  }

  async #recover(request: JoinRequest, token: TokenRecord, address: string): Promise<HostRecord> {
    const recovered = await this.#hosts.update(token.recovers as string, (host) => {
      refuseIfRevoked(host);
      // A unique index does not look within one document.
      if (host.tokens?.includes(token._id)) throw new DuplicateKey();
      const cause = { cause: `spent recovery token ${token._id} from ${address}`, by: host._id };
      const cutOff = stepHost(host, "disconnect", cause);
      return {
        ...cutOff,
        ...spend(host, token),
        instance_id: request.instance_id,
        secret_digest: digestOf(request.secret),
        hostname: request.hostname,
        hardware_serial: request.hardware_serial,
        address,
        connection: host.connection + 1,
        conflict: undefined,
        rotation_requested: undefined,
        history: [...(cutOff?.history ?? []), historyNote(host.state.admission, "recover", cause)],
      };
    });
    return this.#inheritance.propagate(recovered);
  }
}
