import { asText } from "../../schemas/inputs.ts";
import type { ActionContext, ActionHandler } from "../actions/action-context.ts";
import { checkPortName, runSerial } from "../actions/serial-action.ts";
import { builtinSignatures } from "../config/signatures.ts";
import { ReservedPorts } from "../streams/reserved-ports.ts";

/** The action `serial`. Outside a reservation it records its port itself, from before the `before` hook. */
export function serialHandler(context: ActionContext): ActionHandler {
  const { device, lock, workspace } = context;
  const log = (data: Buffer): void => workspace.spool.write("stdout", data);
  let own: ReservedPorts | undefined;
  return {
    ...builtinSignatures.serial,
    async setUp(before, args) {
      checkPortName(context, asText(args.params.get("port")));
      if (lock.sharedPorts) return;
      own = new ReservedPorts(device, lock, asText(args.params.get("port")), log);
      await own.beginHook(before);
    },
    async run(_context, args, { name }) {
      if (lock.sharedPorts) return runSerial(args, { ports: lock.sharedPorts, name, needsPort: false, onOutput: log });
      const ports = own as ReservedPorts;
      await ports.record();
      return runSerial(args, { ports, name, needsPort: true, onOutput: () => {} });
    },
    tearDown: async () => own?.close(),
  };
}
