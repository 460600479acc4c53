import { z } from "zod";
import { id, opaque } from "../fields.ts";
import { limits } from "../limits.ts";

export const pageRequest = z.object({
  limit: z.int().min(1).max(limits.pageItems).default(100),
  cursor: id.nullish().describe("From the previous page."),
});

export const searchRequest = pageRequest.extend({
  search: opaque(0, limits.searchLength)
    .optional()
    .describe("Words, each of which must be found, in any case. A page may then be short or empty, and not the last."),
  names: z.boolean().optional().describe("Add the names of the ids that the items mention."),
});

export const withHistory = z.boolean().default(true).describe("False leaves each item's `history` empty.");

export interface Page<Item> {
  items: Item[];
  cursor: string | null;
  names?: Record<string, string> | undefined;
}

export function page<Item extends z.ZodType>(
  item: Item,
): z.ZodObject<{ items: z.ZodArray<Item>; cursor: z.ZodNullable<z.ZodString> }> {
  return z.object({ items: z.array(item), cursor: z.string().nullable().describe("Null on the last page.") });
}

const names = z.record(z.string(), z.string()).optional().describe("By id, if asked for. Only what the key can see.");

/** The result of a `searchRequest`. */
export function namedPage<Item extends z.ZodType>(
  item: Item,
): z.ZodObject<ReturnType<typeof page<Item>>["shape"] & { names: typeof names }> {
  return page(item).extend({ names });
}
