/** Calls `work` for each index below `count`, `atOnce` at a time. It makes no promise ahead of its turn. */
export async function times(count, atOnce, work) {
  let next = 0;
  async function lane() {
    while (next < count) await work(next++);
  }
  await Promise.all(Array.from({ length: Math.min(count, atOnce) }, lane));
}
