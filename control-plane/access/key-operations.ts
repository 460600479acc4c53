import { MusterError } from "../../schemas/errors.ts";
import type { Operator } from "../model/operator.ts";
import type { Handlers } from "../requests/routes.ts";
import { findPage, idPrefix, onlyMatch } from "../storage/queries.ts";
import { isLive, type KeyRecord, keyView } from "./key-record.ts";
import { type Keys, newKeyCredential } from "./keys.ts";

/** What operators can do with keys. `endpoints` gives the URLs and the CA for a new key's profile. */
export function keyOperations(
  keys: Keys,
  endpoints: () => { urls: string[]; ca: string; plainHttp: boolean },
  endReservations: (keyId: string, by: string) => Promise<void>,
  queueUsed: (keyId: string) => number,
) {
  return {
    "keys/create": async (terms, { keyId }) => {
      const credential = newKeyCredential();
      const { urls, ca } = endpoints();
      return { key: keyView(await keys.add(credential, terms, keyId)), profile: { urls, ca, ...credential } };
    },
    "keys/list": async (request) => {
      const { items, cursor } = await findPage(keys.collection, [], request);
      return { items: items.map((key) => ({ ...keyView(key), queue_used: queueUsed(key._id) })), cursor };
    },
    "keys/resolve": async ({ reference }) => {
      const matches = await keys.collection.find({ $or: [idPrefix(reference), { name: reference }] }).toArray();
      const live = matches.filter((key) => isLive(key) || key._id === reference);
      return keyView(onlyMatch("key", reference, live.length > 0 ? live : matches));
    },
    "keys/revoke": async ({ key_id }, { keyId }) => {
      if (key_id === keyId) throw new MusterError("conflict", "A key cannot revoke itself. Use another admin's key.");
      const key = await keys.revoke(key_id);
      await endReservations(key_id, keyId);
      return keyView(key);
    },
    "keys/self": async (_, { keyId }) => keyView((await keys.find(keyId)) as KeyRecord),
    "dashboard/link": async (_, { keyId, credentialId }) => {
      // Otherwise a session could renew itself for ever.
      if (credentialId !== keyId) throw new MusterError("forbidden", "Only a key makes links: `muster dashboard`.");
      const { code, expiresAt } = await keys.newLoginCode(keyId);
      // Behind the #, the code reaches no proxy's log and no Referer header.
      return { path: `/#login=${code}`, plain_http: endpoints().plainHttp, expires_at: expiresAt.toISOString() };
    },
    "dashboard/logout": (_, operator) => keys.logOut(operator).then(() => ({})),
  } satisfies Partial<Handlers<"controller", Operator>>;
}
