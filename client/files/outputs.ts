import type { OutputFile, Task } from "../../schemas/entities/task.ts";

export function outputsOf({ attempts }: Task): OutputFile[] {
  const last = attempts.at(-1);
  return last?.files ?? last?.late?.files ?? [];
}
