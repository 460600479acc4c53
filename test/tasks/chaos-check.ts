import { isFinal } from "../../schemas/task.ts";

/**
 * The promises that a run has broken. `ledgers` has each device's lines, `STEP TASK ATTEMPT`, in the order that its
 * actions and `after` hooks wrote them. `submitted` and `results` are what the server acknowledged. `tasks` is what it has.
 */
export function brokenPromises({ ledgers, submitted, results, tasks }) {
  const broken = [];
  const stored = new Map(tasks.map((task) => [task._id, task]));
  const started = new Set();
  const ended = new Set();
  for (const [device, lines] of Object.entries(ledgers)) {
    const left = new Set();
    let current: string | undefined;
    for (const line of lines) {
      const [step, taskId, number] = line.split(" ");
      const attempt = `${taskId} ${number}`;
      if (attempt !== current) left.add(current);
      current = attempt;
      if (left.has(attempt)) broken.push(`two attempts at once: ${line} on ${device}`);
      if (step === "end") ended.add(attempt);
      if (step !== "start") continue;
      if (started.has(attempt)) broken.push(`ran twice: ${attempt}`);
      started.add(attempt);
      if (stored.get(taskId)?.attempts[number - 1]?.device_id !== device) broken.push(`unrecorded attempt: ${attempt}`);
    }
  }
  for (const id of submitted) {
    const task = stored.get(id);
    if (!task || !isFinal(task.state)) broken.push(`never ended: ${id}`);
    else if (task.state === "succeeded" && !ended.has(`${id} ${task.attempts.length}`))
      broken.push(`false success: ${id}`);
  }
  for (const { task_id, lease_id, outcome, exit_code } of results) {
    const attempt = stored.get(task_id)?.attempts.find((each) => each.lease_id === lease_id);
    if (attempt?.outcome !== outcome || attempt.exit_code !== (exit_code ?? undefined))
      broken.push(`result not stored: ${task_id}`);
  }
  return broken;
}
