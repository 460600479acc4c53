import { asText } from "../../schemas/inputs.ts";
import type { ActionContext, ActionHandler } from "../actions/action-context.ts";
import { VarMask } from "../actions/mask-vars.ts";
import { checkPortName, runSerial } from "../actions/serial-action.ts";
import { builtinSignatures } from "../config/signatures.ts";
import { ReservedPorts } from "../streams/reserved-ports.ts";

/** The action `serial`. Outside a reservation it records its port itself, from before the `before` hook. */
export function serialHandler(context: ActionContext): ActionHandler {
  const { device, lock, workspace } = context;
  const mask = new VarMask(device.resolved.spec.vars, (data) => workspace.spool.write("stdout", data));
  const log = (data: Buffer): void => mask.write(data);
  let own: ReservedPorts | undefined;
  return {
    ...builtinSignatures.serial,
    async setUp(before, args) {
      checkPortName(context, asText(args.params.get("port")));
      if (lock.sharedPorts) return;
      own = new ReservedPorts(device, lock, (port) => port.on("output", log), [asText(args.params.get("port"))]);
      await own.beginHook(before);
    },
    async run(_context, args, { name }) {
      if (lock.sharedPorts) return runSerial(args, { ports: lock.sharedPorts, name, needsPort: false, onOutput: log });
      const ports = own as ReservedPorts;
      await ports.record();
      return runSerial(args, { ports, name, needsPort: true, onOutput: () => {} });
    },
    async tearDown() {
      await own?.close();
      mask.end();
    },
  };
}
