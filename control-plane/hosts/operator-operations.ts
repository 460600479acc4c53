import type { Host } from "../../schemas/entities/fleet.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { LabelInheritance } from "../devices/label-inheritance.ts";
import { type HostRecord, type HostStore, refuseIfRevoked, relabelHost, stepHost } from "../model/host.ts";
import type { HostEventType } from "../model/host-machine.ts";
import { changeOperatorLabels, describeLabelChange, sameLabels } from "../model/labels.ts";
import { askedBy, historyNote } from "../model/lifecycle.ts";
import { canSee, type Operator } from "../model/operator.ts";
import { resolveHost } from "../model/search.ts";
import type { Handlers } from "../requests/routes.ts";

/** What operators can do with hosts. Each is safe to repeat. */
export function operatorHostOperations(
  hosts: HostStore,
  inheritance: LabelInheritance,
  withdrawOffers: (hostId: string) => Promise<unknown>,
  views: { host(record: HostRecord): Promise<Host> },
) {
  async function applyEvent(hostId: string, type: HostEventType, operator: Operator): Promise<Host> {
    const moved = await hosts.update(hostId, (host) => {
      if (type !== "revoke") refuseIfRevoked(host);
      if (host.state.admission === "pending" && (type === "drain" || type === "resume")) {
        throw new MusterError("conflict", `Host ${hostId} is pending, so it gets no work yet. Approve it first.`);
      }
      return stepHost(host, type, askedBy(operator));
    });
    if (type === "drain" || type === "revoke") await withdrawOffers(hostId);
    return views.host(moved);
  }

  return {
    "hosts/get": async ({ host_id }, operator) =>
      views.host(await hosts.get(host_id, (host) => canSee(operator, host))),
    "hosts/resolve": async ({ reference }, operator) => views.host(await resolveHost(hosts, reference, operator)),
    "hosts/approve": ({ host_id }, operator) => applyEvent(host_id, "approve", operator),
    "hosts/drain": ({ host_id }, operator) => applyEvent(host_id, "drain", operator),
    "hosts/resume": ({ host_id }, operator) => applyEvent(host_id, "resume", operator),
    "hosts/revoke": ({ host_id }, operator) => applyEvent(host_id, "revoke", operator),
    "hosts/label": async (request, { keyId }) => {
      const labelled = await hosts.update(request.host_id, (host) => {
        const labels = changeOperatorLabels(host.operator_labels, host.labels, request);
        if (sameLabels(labels, host.operator_labels)) return undefined;
        const entry = historyNote(host.state.admission, "label", { cause: describeLabelChange(request), by: keyId });
        return { ...relabelHost(host, { operator_labels: labels }), history: [entry] };
      });
      const host = await inheritance.propagate(labelled);
      await withdrawOffers(host._id);
      return views.host(host);
    },
    "hosts/rotate": async ({ host_id }, operator) => {
      const asked = await hosts.update(host_id, (host) => {
        refuseIfRevoked(host);
        const entry = historyNote(host.state.admission, "request_rotation", askedBy(operator));
        return host.rotation_requested ? undefined : { rotation_requested: true, history: [entry] };
      });
      return views.host(asked);
    },
  } satisfies Partial<Handlers<"controller", Operator>>;
}
