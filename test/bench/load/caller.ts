import { type Scope, scopePrefix } from "../../../schemas/protocol/topics.ts";
import { type Login, publishPacket, Wire } from "./wire.ts";

/** Muster's requests and replies on a wire. */
export class Caller {
  readonly wire: Wire;
  readonly #prefix: string;
  readonly #unanswered = new Map();
  #lastId = 0;

  static async open(port: number, scope: Scope, login: Login): Promise<Caller> {
    const prefix = scopePrefix(scope, login.clientId);
    return new Caller(await Wire.open(port, login, `${prefix}reply`), prefix);
  }

  private constructor(wire: Wire, prefix: string) {
    this.wire = wire;
    this.#prefix = prefix;
    wire.onPublish = (payload) => this.#settle(JSON.parse(payload.toString()));
    void wire.closed.then((fault) => {
      for (const { reject } of this.#unanswered.values()) reject(fault);
    });
  }

  // biome-ignore lint/suspicious/noExplicitAny: whatever JSON the server answered
  request(operation: string, fields: object): Promise<any> {
    const request_id = ++this.#lastId;
    return new Promise((resolve, reject) => {
      this.wire.write(publishPacket(this.#prefix + operation, JSON.stringify({ request_id, ...fields })));
      this.#unanswered.set(request_id, { resolve, reject });
    });
  }

  /** A refusal that names no request closes the wire, which fails every request that waits. */
  #settle({ request_id, ok, result, error }): void {
    const waiter = this.#unanswered.get(request_id);
    this.#unanswered.delete(request_id);
    if (ok) waiter.resolve(result);
    else {
      const refusal = Object.assign(new Error(`${error.code}: ${error.message}`), { code: error.code });
      if (waiter) waiter.reject(refusal);
      else this.wire.close(refusal);
    }
  }
}
