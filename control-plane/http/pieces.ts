import { RESPONSE_ALREADY_SENT } from "@hono/node-server/utils/response";
import { type Context, Hono } from "hono";
import { MusterError } from "../../schemas/errors.ts";
import { describeFaults } from "../../schemas/fields.ts";
import {
  BODY_BYTES,
  PAGE_SPAN_BYTES,
  type PageName,
  PIECES_PER_REQUEST,
  type PieceReplies,
  type PieceRequest,
  type PieceStep,
  pieceRequests,
  piecesPath,
} from "../../schemas/protocol/pieces.ts";
import type { Packed } from "../../system/compression.ts";
import { encodeList, totalSize } from "../../system/pieces/chunking.ts";
import { decodeBody, encodeBody } from "../../system/pieces/frames.ts";
import { parseBody } from "../requests/parsing.ts";
import { type FileRecord, type FileStore, idsOf, noLongerKept } from "../storage/file-store.ts";
import { FileUploads } from "../storage/file-uploads.ts";
import { pageKey, type StoredPage } from "../storage/piece-store.ts";
import type { HttpEnvironment } from "./app.ts";
import { bodyOf, type FileAccess } from "./file-access.ts";

type HttpContext = Context<HttpEnvironment>;

async function requestOf<Step extends PieceStep>(
  context: HttpContext,
  step: Step,
): Promise<PieceRequest<Step> & { pieces: AsyncIterable<Packed> }> {
  if (context.env.incoming.headers.expect) context.env.outgoing.writeContinue();
  const { head, pieces } = await decodeBody(bodyOf(context), BODY_BYTES);
  const parsed = pieceRequests[step].safeParse(parseBody(head));
  if (!parsed.success) throw new MusterError("invalid_request", describeFaults(parsed.error));
  return { ...(parsed.data as PieceRequest<Step>), pieces };
}

async function reply({ env }: HttpContext, head: PieceReplies[PieceStep], pieces?: Packed[]): Promise<Response> {
  const body = await encodeBody(head, pieces);
  env.incoming.resume();
  env.outgoing.writeHead(200, { "content-type": "application/octet-stream", "content-length": body.length }).end(body);
  return RESPONSE_ALREADY_SENT;
}

function tooMuch(): MusterError {
  return new MusterError("invalid_request", "That is more than one reply holds. Ask for less at a time.");
}

/** Transfers in pieces. A piece is read only by its place in a file that the caller may read, never by its hash. */
export function pieceRoutes(access: FileAccess, files: FileStore): Hono<HttpEnvironment> {
  const uploads = new FileUploads(files);

  /** A page in which no piece starts, as a file's last may be, is empty. */
  async function pagesOf(context: HttpContext, names: PageName[]): Promise<(StoredPage & { owner: string })[]> {
    const records = await access.readable(context, names);
    const keys = names.map(({ page }, index) => pageKey((records[index] as FileRecord)._id, page));
    const pages = await files.pieces.pages(keys);
    return records.map(({ owner, size }, index) => ({
      owner,
      ...(pages.get(keys[index] as string) ?? { offset: size, pieces: [] }),
    }));
  }

  const app = new Hono<HttpEnvironment>();
  for (const task of [undefined, ":task_id"]) {
    app.post(piecesPath("offer", task), async (context) => {
      const owner = await access.uploader(context);
      const { pages } = await requestOf(context, "offer");
      return reply(context, { missing: await uploads.offer(owner, pages) });
    });
    app.post(piecesPath("store", task), async (context) => {
      const owner = await access.uploader(context);
      const { pages, pieces } = await requestOf(context, "store");
      await uploads.store(owner, pages, pieces);
      return reply(context, {});
    });
    app.post(piecesPath("verify", task), async (context) => {
      const owner = await access.uploader(context);
      const request = await requestOf(context, "verify");
      return reply(context, { files: await uploads.verify(owner, request.files) });
    });
  }
  app.post(piecesPath("list", ":task_id"), async (context) => {
    const found = await pagesOf(context, (await requestOf(context, "list")).pages);
    if (found.flatMap(({ pieces }) => pieces).length > PIECES_PER_REQUEST) throw tooMuch();
    const pages = found.map(({ offset, pieces }) => ({ offset, list: encodeList(pieces).toString("base64") }));
    return reply(context, { pages });
  });
  return app.post(piecesPath("fetch", ":task_id"), async (context) => {
    const { pages } = await requestOf(context, "fetch");
    const wanted = (await pagesOf(context, pages)).flatMap(({ owner, pieces }, index) =>
      (pages[index]?.wanted ?? []).map((position) => {
        const piece = pieces[position];
        if (!piece) throw noLongerKept();
        return { ...piece, owner };
      }),
    );
    if (wanted.length > PIECES_PER_REQUEST || totalSize(wanted) > PAGE_SPAN_BYTES) throw tooMuch();
    const found = new Map<string, Map<string, Packed>>();
    for (const owner of new Set(wanted.map(({ owner }) => owner)))
      found.set(owner, await files.pieces.read(owner, idsOf(wanted.filter((piece) => piece.owner === owner))));
    const pieces = wanted.map(({ owner, id }) => found.get(owner)?.get(id));
    if (!pieces.every((piece) => piece !== undefined)) throw noLongerKept();
    return reply(context, {}, pieces);
  });
}
