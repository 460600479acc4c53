import type { ActionContext, ActionHandler } from "../actions/action-context.ts";
import { serialAction } from "../actions/serial-action.ts";

/** The action `serial`. */
export function serialHandler(_context: ActionContext): ActionHandler {
  return serialAction;
}
