import test from "ava";
import fc from "fast-check";
import { batched } from "../../../control-plane/storage/batcher.ts";

test("each caller gets its own result, and no more batches are in flight than there are lanes", async (t) => {
  const bursts = fc.array(fc.integer({ min: 1, max: 1500 }), { minLength: 1, maxLength: 6 });
  const property = fc.asyncProperty(bursts, fc.integer({ min: 1, max: 2 }), async (sizes, lanes) => {
    let [inFlight, most] = [0, 0];
    const double = batched(async (inputs: number[]) => {
      most = Math.max(most, ++inFlight);
      for (let turn = inputs.length % 4; turn >= 0; turn--) await new Promise(setImmediate);
      inFlight--;
      return inputs.map((input) => 2 * input);
    }, lanes);
    const results = [];
    for (const size of sizes) {
      for (let count = 0; count < size; count++) results.push(double(results.length));
      await new Promise(setImmediate);
    }
    return (await Promise.all(results)).every((result, index) => result === 2 * index) && most <= lanes;
  });
  await t.notThrowsAsync(fc.assert(property, { seed: 1, numRuns: 60 }));
});
