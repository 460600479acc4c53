import { MusterError } from "../../schemas/errors.ts";
import type { ResultOf } from "../../schemas/operations/index.ts";
import { type HostStore, refuseIfRevoked } from "../model/host.ts";
import type { Operator } from "../model/operator.ts";
import type { Handlers } from "../requests/routes.ts";
import { newSecret } from "../storage/ids.ts";
import { findPage, idPrefix, onlyMatch } from "../storage/queries.ts";
import type { TokenRecord, Tokens, TokenTerms } from "./tokens.ts";

/** What operators can do with tokens. `joinString` puts a token into the text that a host joins with. */
export function tokenOperations(tokens: Tokens, hosts: HostStore, joinString: (token: string) => string) {
  async function issue(terms: TokenTerms, { keyId }: Operator): Promise<ResultOf<"controller", "tokens/create">> {
    const token = newSecret("mustertoken");
    const { _id, expires_at } = (await tokens.add(token, terms, keyId)) as TokenRecord;
    return { token_id: _id, token, join: joinString(token), expires_at: expires_at.toISOString() };
  }

  return {
    "tokens/create": async (terms, operator) => {
      if (terms.recovers) refuseIfRevoked(await hosts.get(terms.recovers));
      return issue(terms, operator);
    },
    "tokens/create-many": async (terms, operator) => ({
      items: await Promise.all(Array.from({ length: terms.count }, () => issue(terms, operator))),
    }),
    "tokens/import": async (request, { keyId }) => {
      const added = await tokens.addAll(request.tokens, request.ttl_seconds, keyId);
      return { added, known: request.tokens.length - added };
    },
    "tokens/list": async (request) => {
      const { items, cursor } = await findPage(tokens.collection, [], request);
      return { items: await Promise.all(items.map((token) => tokens.view(token))), cursor };
    },
    "tokens/resolve": async ({ reference }) => {
      const { items } = await findPage(tokens.collection, [idPrefix(reference)], { limit: 20 });
      return tokens.view(onlyMatch("token", reference, items));
    },
    "tokens/cancel": async ({ token_id }, { keyId }) => {
      const token = await tokens.collection.findOne({ _id: token_id });
      if (!token) throw new MusterError("not_found", `There is no token with the id ${token_id}.`);
      await tokens.cancel(token, keyId);
      const view = await tokens.view(token);
      if (view.used_by) {
        throw new MusterError(
          "conflict",
          `Host ${view.used_by} has already spent this token. Revoke that host instead.`,
        );
      }
      return view;
    },
  } satisfies Partial<Handlers<"controller", Operator>>;
}
