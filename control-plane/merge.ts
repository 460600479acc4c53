/**
 * `{ ...base, ...change }` for busy paths. In Node 20, a literal that begins with a spread and then adds a key gets a
 * hidden class of its own each time. That costs a microsecond a key, and slows all code that later reads the object.
 */
export function merge<Fields extends object>(
  base: Fields | undefined,
  ...changes: (NoInfer<Partial<Fields>> | undefined | false)[]
): Fields {
  return Object.assign({}, base, ...changes);
}
