import { join } from "node:path";
import envPaths from "env-paths";

const folders = envPaths("muster", { suffix: "" });

export const defaultDataDir = join(folders.data, "server");
export const defaultStateDir = join(folders.data, "agent");
export const cacheDir = folders.cache;
export const codeCacheDir = join(cacheDir, "code");
