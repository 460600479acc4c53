import { createRequire } from "node:module";

export const { version } = createRequire(import.meta.url)("muster/package.json") as { version: string };
