import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import type { Release } from "../schemas/entities/upgrade.ts";

const load = createRequire(import.meta.url);

/** Holds package.json and dist/, whether this code runs from the source or from a bundle. */
export const packageFolder = dirname(load.resolve("muster/package.json"));

/** This build. scripts/pack-release.js names it. */
export const release = load(join(packageFolder, "dist/release/release.json")) as Release;

export const { version } = release;
