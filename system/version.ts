import { createRequire } from "node:module";
import { dirname } from "node:path";

const load = createRequire(import.meta.url);

/** Holds package.json and dist/, whether this code runs from the source or from a bundle. */
export const packageFolder = dirname(load.resolve("muster/package.json"));

export const { version } = load("muster/package.json") as { version: string };
