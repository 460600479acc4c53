import { statSync } from "node:fs";

/**
 * Root works in a state folder as its owner. What it writes must stay readable by the service, and since actions can
 * write there, a link in it could lead anywhere. The whole process changes user meanwhile.
 */
export async function asOwnerOf<T>(folder: string, work: () => Promise<T>): Promise<T> {
  const owner = process.geteuid?.() === 0 && statSync(folder, { throwIfNoEntry: false });
  if (!owner || owner.uid === 0) return work();
  process.setgroups?.([]);
  process.setegid?.(owner.gid);
  process.seteuid?.(owner.uid);
  try {
    return await work();
  } finally {
    process.seteuid?.(0);
    process.setegid?.(0);
  }
}
