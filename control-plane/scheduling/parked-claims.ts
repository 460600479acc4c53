import type { Selector } from "../../schemas/selector.ts";

const EVERYONE = "";
const NOBODY: ReadonlySet<never> = new Set();

/** Claims that wait for work, one a device, longest waiting first. They can be found by host and by label. */
export class ParkedClaims<Claim> {
  readonly #byDevice = new Map<string, { claim: Claim; keys: string[] }>();
  /** Keys are host ids and `key=value` tags, which cannot be mistaken for each other. */
  readonly #byKey = new Map<string, Set<Claim>>();

  park(claim: Claim, deviceId: string, hostId: string, tags: string[]): void {
    const keys = [EVERYONE, hostId, ...tags];
    this.#byDevice.set(deviceId, { claim, keys });
    for (const key of keys) this.#byKey.set(key, (this.#byKey.get(key) ?? new Set<Claim>()).add(claim));
  }

  remove(deviceId: string): Claim | undefined {
    const parked = this.#byDevice.get(deviceId);
    if (!parked) return undefined;
    this.#byDevice.delete(deviceId);
    for (const key of parked.keys) {
      const claims = this.#byKey.get(key) as Set<Claim>;
      claims.delete(parked.claim);
      if (claims.size === 0) this.#byKey.delete(key);
    }
    return parked.claim;
  }

  ofDevice(deviceId: string): Claim | undefined {
    return this.#byDevice.get(deviceId)?.claim;
  }

  ofHost(hostId: string): Claim[] {
    return [...(this.#byKey.get(hostId) ?? NOBODY)];
  }

  /** The smallest set at hand that holds every claim whose device matches. It may hold others too. */
  candidates(requirements: Selector): ReadonlySet<Claim> {
    let smallest = this.#byKey.get(EVERYONE) ?? NOBODY;
    for (const { key, negated, values } of requirements) {
      if (negated || values?.length !== 1) continue;
      const claims = this.#byKey.get(`${key}=${values[0]}`) ?? NOBODY;
      if (claims.size < smallest.size) smallest = claims;
    }
    return smallest;
  }
}
