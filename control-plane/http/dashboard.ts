import { readdir, readFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { gzip } from "node:zlib";
import { type Context, Hono } from "hono";
import { accepts } from "hono/accepts";
import { getMimeType } from "hono/utils/mime";
import { MusterError } from "../../schemas/errors.ts";
import { packageFolder } from "../../system/version.ts";

const FOLDER = join(packageFolder, "dist/dashboard");
const PAGE = "index.html";

/** The page runs only its own files, talks only to this server, and cannot turn text into markup. */
const SAFETY_HEADERS = {
  "content-security-policy":
    "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; img-src 'self'; connect-src 'self'; " +
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
  "cross-origin-opener-policy": "same-origin",
  "cross-origin-resource-policy": "same-origin",
  "referrer-policy": "no-referrer",
  "x-content-type-options": "nosniff",
  "x-frame-options": "DENY",
};

type Encodings = Record<"identity" | "gzip", Uint8Array<ArrayBuffer>>;

async function readBundle(): Promise<Map<string, Encodings>> {
  const assets = await readdir(join(FOLDER, "assets"));
  const files = [PAGE, ...assets.map((name) => `assets/${name}`)].map(async (path): Promise<[string, Encodings]> => {
    const identity = await readFile(join(FOLDER, path));
    return [path, { identity, gzip: await promisify(gzip)(identity) }];
  });
  return new Map(await Promise.all(files));
}

/** The dashboard's built files. They are read at the first visit, and no path from a request reaches the disk. */
export function dashboardRoutes(): Hono {
  let bundle: Promise<Map<string, Encodings>> | undefined;

  async function send(context: Context, path: string): Promise<Response> {
    bundle ??= readBundle().catch(() => {
      bundle = undefined;
      throw new MusterError("not_found", "The dashboard has not been built. Run `npm run build`.");
    });
    const file = (await bundle).get(path);
    if (!file) return context.notFound();
    const encoding = accepts(context, { header: "Accept-Encoding", supports: ["gzip"], default: "identity" });
    return context.body(file[encoding as keyof Encodings], 200, {
      ...SAFETY_HEADERS,
      ...(encoding === "gzip" && { "content-encoding": encoding }),
      "content-type": getMimeType(path) ?? "application/octet-stream",
      // An asset's name holds a hash of its content.
      "cache-control": path === PAGE ? "no-cache" : "public, max-age=31536000, immutable",
      vary: "accept-encoding",
    });
  }

  return new Hono()
    .get("/", (context) => send(context, PAGE))
    .get("/assets/:name", (context) => send(context, `assets/${context.req.param("name")}`));
}
