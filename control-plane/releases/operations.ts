import type { Operator } from "../model/operator.ts";
import type { Handlers } from "../requests/routes.ts";
import type { TaskServices } from "../tasks/index.ts";

/** What operators need to install and upgrade agents. */
export function upgradeOperations(_work: TaskServices) {
  return {} satisfies Partial<Handlers<"controller", Operator>>;
}
