// The child's side of `startScript`. Plain JavaScript, like the peers, so that no loader adds to what they cost.

export const settings = JSON.parse(process.env.BENCH_SETTINGS);

/** Says that the script is set up, then runs the steps that are asked for. A step that fails ends the process. */
export function serveSteps(steps) {
  process.on("message", async ({ name, argument }) => process.send({ result: await steps[name](argument) }));
  process.on("disconnect", () => process.exit());
  process.send({});
}
