import { Aedes, type AedesOptions, type AuthenticateError, type Client } from "aedes";
import { ConnectionRefused, connackCodes } from "../schemas/errors.ts";
import { limits } from "../schemas/limits.ts";
import type { Gateway } from "../schemas/protocol/gateway.ts";
import { claimedPrincipal } from "../schemas/protocol/topics.ts";
import type { BrokerConnection } from "./connection.ts";

const SUBSCRIPTION_REFUSED = 128;

type Done = (error?: Error) => void;

/**
 * Aedes without its router. Nothing that a client publishes is retained or forwarded, and there is no `$SYS`. Requests
 * go from the authorizer to their session, and the control plane writes to each connection directly.
 */
class RouterlessAedes extends Aedes {
  override publish(_packet: unknown, clientOrDone: unknown, done?: Done): void {
    (typeof clientOrDone === "function" ? (clientOrDone as Done) : done)?.();
  }

  override subscribe(_topic: string, _deliver: unknown, done?: Done): void {
    done?.();
  }

  override unsubscribe(_topic: string, _deliver: unknown, done?: Done): void {
    done?.();
  }
}

/** For each connection Aedes would build streams of its queued and retained messages, and there never are any. */
const NOTHING_STORED = {
  outgoingStream: (): never[] => [],
  createRetainedStreamCombi: (): { pipe(): void } => ({ pipe() {} }),
};

function refusal(error: unknown): AuthenticateError {
  const refused = error instanceof ConnectionRefused ? error : new ConnectionRefused("unavailable");
  return Object.assign(refused, { returnCode: connackCodes[refused.reason] });
}

/** An Aedes that binds each connection to the one principal that it proved at CONNECT. */
export async function createAuthorizingAedes(
  gateway: Gateway,
  connectionOf: (client: Client) => BrokerConnection,
): Promise<Aedes> {
  const hooks: AedesOptions = {
    // This stays synchronous, or a PUBLISH could overtake authentication.
    preConnect(_client, packet, done) {
      packet.clean = true;
      packet.will = undefined;
      done(null, true);
    },
    authenticate(client, username, password, done) {
      const principal = claimedPrincipal(client.id, username, password?.toString());
      if (!principal) return done(refusal(new ConnectionRefused("bad_credential")), false);
      const connection = connectionOf(client);
      gateway.open(principal, connection).then(
        (session) => {
          connection.bind(principal, session);
          done(null, true);
        },
        (error: unknown) => done(refusal(error), false),
      );
    },
    // This stays synchronous too, or one client's requests could change order.
    authorizePublish(client, { topic, payload, qos }, done) {
      const accepted = client !== null && qos < 2 && connectionOf(client).request(topic, payload as Buffer);
      done(accepted ? null : new Error("published outside its scope, or at QoS 2"));
    },
    authorizeSubscribe(client, subscription, done) {
      done(null, connectionOf(client).subscribe(subscription.topic) ? subscription : null);
    },
    authorizeForward: () => null,
  };
  // The id length applies to MQTT 3.1 alone, whose default of 23 is shorter than a controller's id.
  const aedes = new RouterlessAedes({ ...hooks, connectTimeout: limits.connectMs, maxClientsIdLength: 256 });
  aedes.on("subscribe", (subscriptions, client) => {
    const granted = subscriptions.filter(({ qos }) => (qos as number) !== SUBSCRIPTION_REFUSED);
    connectionOf(client).subscribed(granted.map(({ topic }) => topic));
  });
  aedes.on("unsubscribe", (filters, client) => {
    for (const filter of filters) connectionOf(client).unsubscribe(filter);
  });
  await aedes.listen();
  Object.assign((aedes as Aedes & { persistence: object }).persistence, NOTHING_STORED);
  return aedes;
}
