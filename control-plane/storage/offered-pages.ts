import { LRUCache } from "lru-cache";
import type { PageName } from "../../schemas/protocol/pieces.ts";
import { totalSize } from "../../system/pieces/chunking.ts";
import type { FileRecord } from "./file-store.ts";
import type { StoredPage } from "./piece-store.ts";

const MOST_BYTES = 64 * 1024 * 1024;
const MOST_PAGES = 2048;
const KEEP_MS = 30_000;

/** A page of an upload that is under way, and what this server has seen of its pieces. */
export interface OfferedPage extends StoredPage {
  file: FileRecord;
  /** The ids of those that may not be stored yet. */
  awaited: Set<string>;
  /** The bytes of those that were inserted after the page was, so that no removal can take them. */
  inserted: Map<string, Buffer>;
}

function keyOf(owner: string, { sha256, size, page }: PageName): string {
  return `${owner}/${sha256}/${size}/${page}`;
}

/** Saves reading back what has just been written. The upload may have been dropped since, so a write checks afterwards. */
export class OfferedPages {
  readonly #pages = new LRUCache<string, OfferedPage>({
    max: MOST_PAGES,
    maxSize: MOST_BYTES,
    sizeCalculation: ({ pieces }) => totalSize(pieces),
    ttl: KEEP_MS,
    ttlAutopurge: true,
    updateAgeOnGet: true,
  });

  get(owner: string, name: PageName): OfferedPage | undefined {
    return this.#pages.get(keyOf(owner, name));
  }

  set(page: number, offered: OfferedPage): void {
    this.#pages.set(keyOf(offered.file.owner, { ...offered.file, page }), offered);
  }

  delete(file: FileRecord, page: number): void {
    this.#pages.delete(keyOf(file.owner, { ...file, page }));
  }
}
