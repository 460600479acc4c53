// Node's own compile cache needs version 22, so this keeps V8's compiled code between runs.
import * as fs from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { deserialize, serialize } from "node:v8";
import { Script } from "node:vm";
import { crc32 } from "node:zlib";
import { codeCacheDir } from "../system/user-folders.ts";

/** A cache is about 1 MB. */
const FILES_KEPT = 40;
const CHECKSUM_BYTES = 4;

/** The cache only saves time, so a home folder that is missing, full or read-only is no error. */
function ifPossible<T>(work: () => T): T | undefined {
  try {
    return work();
  } catch (error) {
    if (!(error as NodeJS.ErrnoException).syscall) throw error;
    return undefined;
  }
}

/** A cache is code. Under `sudo` the home folder may be another user's, who must not choose what root runs. */
function isOwn({ uid, mode }: fs.Stats): boolean {
  return !process.geteuid || (uid === process.geteuid() && (mode & 0o022) === 0);
}

/** V8 has no checksum on a cache, and would run a damaged one. */
function checksumOf(data: Buffer): Buffer {
  return Buffer.from(Uint32Array.of(crc32(data)).buffer);
}

function read(path: string): Buffer | undefined {
  const descriptor = fs.openSync(path, "r");
  try {
    if (!isOwn(fs.fstatSync(descriptor))) return undefined;
    const content = fs.readFileSync(descriptor);
    const data = content.subarray(0, -CHECKSUM_BYTES);
    return data.length > 0 && checksumOf(data).equals(content.subarray(-CHECKSUM_BYTES)) ? data : undefined;
  } finally {
    fs.closeSync(descriptor);
  }
}

/** False if the folder is, or would be made in, another user's. */
function makeOwnFolder(folder: string): boolean {
  const found = fs.statSync(folder, { throwIfNoEntry: false });
  if (found) return !process.geteuid || found.uid === process.geteuid();
  if (dirname(folder) === folder || !makeOwnFolder(dirname(folder))) return false;
  fs.mkdirSync(folder, { recursive: true, mode: 0o700 });
  return true;
}

function write(path: string, data: Buffer): void {
  const temporary = `${path}.${process.pid}`;
  try {
    fs.writeFileSync(temporary, Buffer.concat([data, checksumOf(data)]), { mode: 0o600, flag: "wx" });
    fs.renameSync(temporary, path);
  } finally {
    fs.rmSync(temporary, { force: true });
  }
  const files = fs.readdirSync(codeCacheDir).map((name) => join(codeCacheDir, name));
  const newestFirst = files.map((file) => ({ file, ...fs.statSync(file) })).sort((a, b) => b.mtimeMs - a.mtimeMs);
  for (const { file } of newestFirst.slice(FILES_KEPT)) fs.rmSync(file, { force: true });
}

/** Loads the CommonJS files of one folder, with the code that V8 compiled for them in an earlier run. */
export class CachingLoader {
  readonly #folder: string;
  readonly #path: string;
  readonly #cache: Map<string, Buffer>;
  readonly #maySave: boolean;
  readonly #loaded = new Map<string, { source: string; script: Script; exports: unknown }>();
  readonly #requirePackage: NodeJS.Require;

  /** `name` must change with the files' contents, of which V8 checks only the length. */
  constructor(folder: string, name: string) {
    this.#folder = folder;
    // A cache also holds the files' paths, for stacks, so two copies of one build do not share it.
    this.#path = join(codeCacheDir, [name, fs.statSync(folder).ino, process.version, process.arch].join("-"));
    this.#requirePackage = createRequire(join(folder, "index.cjs"));
    const saved = ifPossible(() => read(this.#path));
    this.#cache = saved ? deserialize(saved) : new Map();
    // The folder is made at once, since the sandbox can keep programs only from one that exists.
    this.#maySave = saved !== undefined || ifPossible(() => makeOwnFolder(codeCacheDir)) === true;
  }

  readonly require = (name: string): unknown => {
    if (!name.startsWith("./")) return this.#requirePackage(name);
    let module = this.#loaded.get(name);
    if (!module) {
      const filename = join(this.#folder, name);
      const source = `(function (module, require, __filename, __dirname) {${fs.readFileSync(filename, "utf8")}\n})`;
      module = { source, script: new Script(source, { filename, cachedData: this.#cache.get(name) }), exports: {} };
      module.script.runInThisContext()(module, this.require, filename, this.#folder);
      this.#loaded.set(name, module);
    }
    return module.exports;
  };

  /** Of a file that has been loaded. */
  textOf(name: string): string | undefined {
    return this.#loaded.get(name)?.source;
  }

  /** Call it once the code that is worth keeping has run. It does nothing if the cache had every file. */
  save(): void {
    const loaded = [...this.#loaded];
    if (!this.#maySave || loaded.every(([, { script }]) => script.cachedDataRejected === false)) return;
    for (const [name, { script }] of loaded) this.#cache.set(name, script.createCachedData());
    ifPossible(() => write(this.#path, serialize(this.#cache)));
  }
}
