import type { ServerAddress } from "../../schemas/entities/fleet.ts";
import { isIngress, webSocketUrl } from "../../schemas/protocol/http.ts";

const MAX_LIVE = 32;
/** Addresses that are no longer listed are kept for a while, since their servers may only be restarting. */
const MAX_FORMER = 8;

function shuffled<Item>(items: Item[]): Item[] {
  const keyed = items.map((item) => ({ item, key: Math.random() }));
  return keyed.sort((one, other) => one.key - other.key).map(({ item }) => item);
}

/** Where the servers are: the addresses that a client was given, which it never forgets, and those it has learnt. */
export class ServerList {
  /** Newest first. */
  learnt: string[];
  /** Whether the last list had more than one server. */
  several = false;
  readonly #given: string[];
  readonly #order: (urls: string[]) => string[];
  /** The addresses of each live server, beginning with the one that sent the list. */
  #live: string[][] = [];
  /** For each address that was dialled, all the addresses of the server behind it. */
  readonly #aliases = new Map<string, string[]>();
  #preferred: string[] = [];

  /** With `spread`, equally good addresses are tried in random order. */
  constructor(given: string[], { learnt = [], spread = false }: { learnt?: string[]; spread?: boolean } = {}) {
    this.#given = given;
    this.learnt = given.some(isIngress) ? [] : learnt;
    this.#order = spread ? shuffled : (urls) => urls;
  }

  /**
   * Returns whether `learnt` has changed in more than its order. Where several connections share this list, they may be
   * on different servers, so each gives the address that it dialled as `via`.
   */
  learn(servers: ServerAddress[], via?: string): boolean {
    const byWebSocket = this.#given.every((url) => url.startsWith("wss:"));
    this.several = servers.length > 1;
    // An ingress is the only way in, and chooses the server itself.
    if (this.#given.some(isIngress)) return false;
    this.#live = servers.map(({ urls, http_port }) =>
      urls
        .filter((url) => url.startsWith("mqtts://") && URL.canParse(url))
        .map((url) => (byWebSocket ? webSocketUrl(`${new URL(url).hostname}:${http_port}`) : url))
        .filter((url) => URL.canParse(url)),
    );
    if (via) this.#aliases.set(via, this.#live[0] ?? []);
    const live = [...new Set(this.#live.flat())].sort().slice(0, MAX_LIVE);
    const before = this.learnt;
    this.learnt = [...live, ...before.filter((url) => !live.includes(url)).slice(0, MAX_FORMER)];
    return this.learnt.length !== before.length || this.learnt.some((url) => !before.includes(url));
  }

  /** Whether a given address is one that the servers advertise. If not, it is a tunnel, and may be the only way in. */
  get direct(): boolean {
    return this.#given.some((url) => this.learnt.includes(url));
  }

  prefer(url: string): void {
    this.#preferred = [url];
  }

  /** Every address, best first. Given ones that no server advertises lead through a tunnel or a proxy, and come first. */
  inOrder(): string[] {
    const live = this.#live.length > 0 ? this.#live.flat() : this.learnt;
    const all = [...new Set([...this.#given, ...this.learnt])];
    const best = this.direct ? all.filter((url) => live.includes(url)) : this.#given;
    return [...new Set([...this.#preferred, ...this.#order(best), ...this.#order(all)])];
  }

  /** The addresses that are not known to lead to the server in use, in random order. */
  besides(url: string): string[] {
    const aliases = this.#aliases.size > 0 ? this.#aliases.get(url) : this.#live[0];
    const same = [url, ...(aliases ?? [])];
    return shuffled(this.inOrder().filter((other) => !same.includes(other)));
  }
}
