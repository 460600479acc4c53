import { z } from "zod";
import { sha256 } from "../entities/task.ts";
import { limits } from "../limits.ts";

/*
 * Files travel and are stored as pieces, which are cut where the content says, so that an edit changes only those that
 * it touches. A page lists the pieces that start within one `PAGE_BYTES` of the file. docs/files.md has the protocol.
 */
export const SMALLEST_PIECE_BYTES = 12 * 1024;
export const LARGEST_PIECE_BYTES = 64 * 1024;
export const PAGE_BYTES = 4 * 1024 * 1024;
export const PAGES_PER_REQUEST = 320;
/** Enough for one full page, or for small files that are as large together. */
export const PIECES_PER_REQUEST = 1024;
/** The most that the pieces of one page come to, and so what one request moves. */
export const PAGE_SPAN_BYTES = PAGE_BYTES + LARGEST_PIECE_BYTES;
/** A body's room for its JSON and the heads of its frames. */
export const FRAMING_BYTES = 128 * 1024;
export const BODY_BYTES = PAGE_SPAN_BYTES + FRAMING_BYTES;
/** nginx refuses a larger body by default. */
export const INGRESS_BODY_BYTES = 1024 * 1024;

const position = z.int().min(0).max(limits.fileBytes);
const file = z.object({ sha256, size: position });
const page = file.extend({ page: position });
const several = <Item extends z.ZodType>(item: Item) => z.array(item).max(PAGES_PER_REQUEST);

/** The JSON that opens the request of each step. */
export const pieceRequests = {
  offer: z.object({ pages: several(page.extend({ offset: position, list: z.base64() })) }),
  store: z.object({ pages: several(page) }),
  verify: z.object({ files: several(file) }),
  list: z.object({ pages: several(page) }),
  fetch: z.object({ pages: several(page.extend({ wanted: z.array(z.int().min(0)).max(PIECES_PER_REQUEST) })) }),
};

export interface UploadStatus {
  /** `incomplete` lacks something in the page at `offset`. `verifying` ran out of time, so ask again. */
  state: "stored" | "incomplete" | "verifying";
  /** The server has every piece before this. */
  offset: number;
}

/** The JSON that opens each reply, with its items in the order of the request's. */
export interface PieceReplies {
  /** For each page, the positions in its list of the pieces that the server lacks. */
  offer: { missing: number[][] };
  store: object;
  verify: { files: UploadStatus[] };
  list: { pages: { offset: number; list: string }[] };
  fetch: object;
}

export type PieceStep = keyof typeof pieceRequests;
export type PieceRequest<Step extends PieceStep> = z.infer<(typeof pieceRequests)[Step]>;
export type FileDigest = z.infer<typeof file>;
export type PageName = z.infer<typeof page>;

/** With no task, it is where a key uploads inputs. */
export function piecesPath(step: PieceStep, taskId?: string): string {
  return `/v1${taskId ? `/tasks/${taskId}` : ""}/pieces/${step}`;
}
