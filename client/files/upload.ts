import type { PathLike } from "node:fs";
import { MusterError, Problem } from "../../schemas/errors.ts";
import {
  type FileDigest,
  FRAMING_BYTES,
  INGRESS_BODY_BYTES,
  PAGE_BYTES,
  PAGE_SPAN_BYTES,
  PAGES_PER_REQUEST,
  type PageName,
  type UploadStatus,
} from "../../schemas/protocol/pieces.ts";
import { unlessAborted } from "../../system/async.ts";
import { type Packed, pack } from "../../system/compression.ts";
import { bytesOf, cutPage, encodeList, type Page, pageNumber } from "../../system/pieces/chunking.ts";
import type { HttpEndpoint } from "../transport/http-endpoint.ts";
import { readInto, withFile } from "./digest.ts";
import type { PieceSession } from "./piece-session.ts";
import { inBatches, onDisk, pipelined, Transfer, type TransferFile, type TransferOptions } from "./transfer.ts";

/** How many pieces are being compressed ahead of the request that is being filled. */
const PACK_AHEAD = 16;

export interface UploadFile extends TransferFile {
  path: PathLike;
}

export interface UploadOptions extends TransferOptions {
  /** Each request of pieces waits for this. */
  beforeSending?: (() => Promise<void>) | undefined;
}

interface FilePage extends Page {
  file: UploadFile;
}

/** A piece that the server lacks, the page that it is sent under, and each file that it is part of. */
interface Missing {
  page: FilePage;
  data: Buffer;
  files: UploadFile[];
  packed?: Promise<Packed>;
}

function digestOf({ sha256, size }: FileDigest): FileDigest {
  return { sha256, size };
}

function nameOf({ file, offset }: FilePage): PageName {
  return { ...digestOf(file), page: pageNumber(offset) };
}

async function readPage(file: UploadFile, offset: number): Promise<FilePage> {
  const buffer = Buffer.allocUnsafe(Math.min(PAGE_SPAN_BYTES, file.size - offset));
  const read = withFile(file.path, "r", (handle) => readInto(handle, buffer, offset));
  if ((await onDisk(file.path, read)).length < buffer.length)
    throw new Problem(`${file.path} got shorter while it was being sent. Try again once it is complete.`);
  return { file, ...cutPage(buffer, offset) };
}

/** Sends the pieces of files that the server lacks. The server keeps what arrives, so any process can go on with it. */
export class Upload extends Transfer {
  /** Those that the server does not have yet. */
  readonly unfinished: Set<UploadFile>;
  readonly #beforeSending: UploadOptions["beforeSending"];
  /** How many bytes of each file the server is known to have, in this try. */
  readonly #held = new Map<UploadFile, number>();

  constructor(files: UploadFile[], options: UploadOptions = {}) {
    super(options);
    this.unfinished = new Set(files);
    this.#beforeSending = options.beforeSending;
  }

  protected requestBytes({ throughIngress }: HttpEndpoint): number {
    return throughIngress ? INGRESS_BODY_BYTES - FRAMING_BYTES : PAGE_SPAN_BYTES;
  }

  protected async resume(session: PieceSession): Promise<void> {
    this.#held.clear();
    // Asking where to start costs a round trip, which a file of one page would not repay.
    const large = [...this.unfinished].filter(({ size }) => size > PAGE_BYTES);
    const starts = await this.#verify(session, large);
    for (const [file, { offset }] of starts) this.#count(file, offset);

    const files = [...this.unfinished];
    async function* pages(): AsyncIterable<FilePage> {
      for (const file of files) {
        for (let offset = starts.get(file)?.offset ?? 0; offset < file.size; ) {
          const page = await readPage(file, offset);
          offset += page.data.length;
          yield page;
        }
      }
    }
    // The server hashes a large file while more of it arrives.
    let verifying: Promise<unknown> | undefined;
    const verifySoFar = ({ file, offset, data }: FilePage): void => {
      if (offset + data.length === file.size) return;
      verifying ??= this.#verify(session, [file]).then(
        () => (verifying = undefined),
        (error: unknown) => session.end(error),
      );
    };
    const batches = inBatches(pages(), ({ data }) => data.length);
    await pipelined(session, batches, (batch) => this.#send(session, batch), verifySoFar);
    await verifying;

    while (this.unfinished.size > 0) {
      const statuses = await this.#verify(session, [...this.unfinished]);
      if ([...statuses.values()].some(({ state }) => state === "incomplete"))
        throw new MusterError("unavailable", "The server lacks pieces that it had a moment ago.");
    }
  }

  /** Returns the status of those that are not stored yet. */
  async #verify(session: PieceSession, files: UploadFile[]): Promise<Map<UploadFile, UploadStatus>> {
    const statuses = new Map<UploadFile, UploadStatus>();
    for (let start = 0; start < files.length; start += PAGES_PER_REQUEST) {
      const some = files.slice(start, start + PAGES_PER_REQUEST);
      const reply = await session.call("verify", { files: some.map(digestOf) });
      some.forEach((file, index) => {
        const status = reply.files[index] as UploadStatus;
        if (status.state !== "stored") statuses.set(file, status);
        else if (this.unfinished.delete(file)) this.report(file, file.size);
      });
    }
    return statuses;
  }

  /** Returns the last page. */
  async #send(session: PieceSession, pages: FilePage[]): Promise<FilePage> {
    const missing = await this.#offer(session, pages);
    const requests: Promise<unknown>[] = [];
    const fill = async (): Promise<void> => {
      for (let next = 0; next < missing.length; ) {
        if (this.#beforeSending) await unlessAborted(this.#beforeSending(), session.signal);
        const slot = await session.window.acquire(session.signal);
        const [first, send] = [next, [] as Packed[]];
        let bytes = 0;
        for (; next < missing.length; next++) {
          for (const piece of missing.slice(next, next + PACK_AHEAD)) piece.packed ??= pack(piece.data);
          const packed = await (missing[next]?.packed as Promise<Packed>);
          if (next > first && bytes + packed.data.length > slot.bytes) break;
          send.push(packed);
          bytes += packed.data.length;
        }
        const sent = missing.slice(first, next);
        const names = [...new Set(sent.map(({ page }) => page))].map(nameOf);
        const stored = slot.use(bytes, () => session.call("store", { pages: names }, { send }));
        const count = (): void => {
          for (const { files, data } of sent) for (const file of files) this.#count(file, data.length);
        };
        requests.push(stored.then(count).catch((error: unknown) => session.end(error)));
      }
    };
    await fill().catch((error: unknown) => session.end(error));
    await session.all(requests);
    return pages.at(-1) as FilePage;
  }

  async #offer(session: PieceSession, pages: FilePage[]): Promise<Missing[]> {
    const listed = pages.map((page) => ({
      ...nameOf(page),
      offset: page.offset,
      list: encodeList(page.pieces).toString("base64"),
    }));
    const reply = await session.call("offer", { pages: listed });
    const missing = new Map<string, Missing>();
    pages.forEach((page, index) => {
      const lacking = new Set(reply.missing[index]);
      let held = page.data.length;
      for (const piece of page.pieces.filter((_, position) => lacking.has(position))) {
        const entry = missing.get(piece.id) ?? { page, data: bytesOf(page, piece), files: [] };
        missing.set(piece.id, entry);
        entry.files.push(page.file);
        held -= piece.size;
      }
      this.#count(page.file, held);
    });
    return [...missing.values()];
  }

  #count(file: UploadFile, bytes: number): void {
    const held = (this.#held.get(file) ?? 0) + bytes;
    this.#held.set(file, held);
    this.report(file, held);
  }
}
