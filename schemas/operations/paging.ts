import { z } from "zod";
import { id } from "../fields.ts";
import { limits } from "../limits.ts";

export const pageRequest = z.object({
  limit: z.int().min(1).max(limits.pageItems).default(100),
  cursor: id.nullish().describe("From the previous page."),
});

export interface Page<Item> {
  items: Item[];
  cursor: string | null;
}

export function page<Item extends z.ZodType>(
  item: Item,
): z.ZodObject<{ items: z.ZodArray<Item>; cursor: z.ZodNullable<z.ZodString> }> {
  return z.object({ items: z.array(item), cursor: z.string().nullable().describe("Null on the last page.") });
}
