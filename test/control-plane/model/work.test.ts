import test from "ava";
import fc from "fast-check";
import { getSimplePaths } from "xstate/graph";
import { reservationLifecycle, reservationMachine } from "../../../control-plane/model/reservation-machine.ts";
import { taskLifecycle, taskMachine } from "../../../control-plane/model/task-machine.ts";
import { TaskQueue } from "../../../control-plane/scheduling/queue.ts";
import { isFinal } from "../../../schemas/entities/work-constants.ts";
import { selectorMatches } from "../../../schemas/selector.ts";

const events = taskMachine.events.flatMap((type) =>
  type === "fault" || type === "lose" ? [true, false].map((attemptsRemain) => ({ type, attemptsRemain })) : [{ type }],
);
const paths = getSimplePaths(taskMachine, { events });

test("the task machine moves only as designed", (t) => {
  const moves = [...new Set(paths.map(({ state }) => state.value))].flatMap((from) =>
    events.flatMap((event) => {
      const step = taskLifecycle.step(from, event, { cause: "a test", by: "server" });
      return step ? `${from} ${event.type}${event.attemptsRemain ? "+" : ""} ${step.state}` : [];
    }),
  );
  t.deepEqual(moves.sort(), [
    "offered cancel cancelled",
    "offered expire failed",
    "offered start running",
    "offered withdraw queued",
    "queued cancel cancelled",
    "queued expire failed",
    "queued offer offered",
    "running fail failed",
    "running fault failed",
    "running fault+ queued",
    "running lose lost",
    "running lose+ queued",
    "running request_stop stopping",
    "running stop cancelled",
    "running succeed succeeded",
    "stopping fail failed",
    "stopping lose lost",
    "stopping lose+ lost",
    "stopping stop cancelled",
    "stopping succeed succeeded",
  ]);
});

test("on every path a task succeeds or is lost only after it started, and ends where the protocol says", (t) => {
  t.is(new Set(paths.map(({ state }) => state.value)).size, 8);
  for (const { state, steps } of paths) {
    t.is(state.status === "done", isFinal(state.value));
    if (state.value === "succeeded" || state.value === "lost")
      t.regex(steps.at(-2).state.value, /^(running|stopping)$/);
  }
});

test("on every path a reservation is held at most once, by a grant, and never goes back to the queue after it began", (t) => {
  const visited = getSimplePaths(reservationMachine).map(({ steps }) =>
    steps.map(({ state, event }) => `${event.type}>${state.value}`),
  );
  const entries = new Set(visited.flat().filter((step) => />(held|queued)$/.test(step)));
  t.deepEqual([...entries].sort(), ["grant>held", "xstate.init>queued"]);
  for (const state of ["preparing", "held", "ending"]) {
    for (const event of events) t.not(reservationLifecycle.step(state, event, { cause: "", by: "" })?.state, "queued");
  }
  t.is(reservationLifecycle.step("ending", { type: "grant" }, { cause: "", by: "" }), undefined);
});

test("the queue gives each device what a search of every task would", (t) => {
  const selectors = {
    "": ({ pool }) => pool === "default",
    "board=a": ({ pool, board }) => pool === "default" && board === "a",
    "board!=a": ({ pool, board }) => pool === "default" && board !== "a",
    "pool=other": ({ pool }) => pool === "other",
  };
  const deviceId = fc.constantFrom("d_1", "d_2");
  const index = fc.nat(39);
  const task = fc.record({
    action: fc.constantFrom("flash", "reset"),
    priority: fc.integer({ min: -1, max: 1 }),
    target: fc.oneof(
      fc.record({ device_id: deviceId }),
      fc.record({ selector: fc.constantFrom(...Object.keys(selectors)) }),
    ),
  });
  const device = fc.record({
    id: deviceId,
    labels: fc.record({ pool: fc.constantFrom("default", "other"), board: fc.constantFrom("a", "b") }),
    actions: fc.subarray(["flash", "reset"]),
  });
  const step = fc.oneof(
    { arbitrary: fc.record({ add: index }), weight: 3 },
    fc.record({ remove: index }),
    fc.record({ take: device }),
  );
  let taken = 0;
  const property = fc.property(
    fc.array(task, { minLength: 40, maxLength: 40 }),
    fc.array(step, { maxLength: 400, size: "max" }),
    (drafts, steps) => {
      const tasks = drafts.map(({ target, ...rest }, age) => ({
        _id: `t_${100 + age}`,
        attempts: [],
        ...target,
        ...rest,
      }));
      const queue = new TaskQueue();
      const model = new Set();
      for (const { add, remove, take } of steps) {
        if (add !== undefined) {
          queue.add(tasks[add]);
          model.add(tasks[add]);
        } else if (remove !== undefined) {
          queue.remove(tasks[remove]._id);
          model.delete(tasks[remove]);
        } else {
          const fits = ({ action, device_id, selector }) =>
            take.actions.includes(action) && (device_id ? device_id === take.id : selectors[selector](take.labels));
          const [best] = tasks.filter((each) => model.has(each) && fits(each)).sort((a, b) => b.priority - a.priority);
          if (model.delete(best)) taken++;
          const id = queue.first(take.id, take.actions, ({ requirements }) =>
            selectorMatches(requirements, take.labels),
          );
          if (id !== best?._id) return false;
          queue.remove(id);
        }
      }
      return [...queue.heads()].reduce((sum, { size }) => sum + size, 0) === model.size;
    },
  );
  fc.assert(property, { seed: 4, numRuns: 200 });
  t.true(taken > 1000);
});
