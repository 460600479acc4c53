import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { Result } from "../../client/transport/controller-api.ts";
import { installLine } from "../../schemas/protocol/install-line.ts";
import { shellWord } from "../../schemas/text.ts";
import { call } from "../data/api.ts";
import { useLive } from "../data/live.ts";
import { pageOf } from "../data/router.ts";
import { hasRole } from "../data/session.ts";
import { Dialog, Field, openDialog } from "../ui/dialog.tsx";
import { formatTime, plural } from "../ui/format.ts";
import { Icon } from "../ui/icons.tsx";
import { Presence } from "../ui/states.tsx";
import { Command } from "../ui/text.tsx";
import { parseLabels } from "./labels.ts";

const LOOPBACK = /^muster:\/\/(127\.[\d.]+|localhost|\[::1\]):\d+\//;

function JoinStatus({ tokenId }: { tokenId: string }): VNode {
  const { value } = useLive(async () => {
    const { state, used_by: host_id } = await call("tokens/resolve", { reference: tokenId });
    if (!host_id) return { state };
    const [host, devices] = await Promise.all([
      call("hosts/get", { host_id }),
      call("devices/list", { host_id, limit: 1000 }),
    ]);
    return { state, host, devices: devices.items.length };
  }, tokenId);

  if (value?.host) {
    return (
      <div class="arrival good" role="status">
        <Icon name="check" />
        <span>
          <a href={pageOf(value.host.host_id)}>
            <bdi>{value.host.name}</bdi>
          </a>{" "}
          has joined, with {plural(value.devices, "device")}.
        </span>
        <Presence online={value.host.online} />
      </div>
    );
  }
  const ended = value?.state === "expired" || value?.state === "cancelled";
  return (
    <div class={ended ? "arrival bad" : "arrival"} role="status">
      {!ended && <span class="spinner" />}
      <span>{ended ? `The token is ${value.state}. Close this and start again.` : "Waiting for the host to join"}</span>
    </div>
  );
}

function AddHost(): VNode {
  const [token, setToken] = useState<Result<"tokens/create"> & { install: string }>();
  async function create(form: FormData): Promise<void> {
    const { installer_sha256 } = await call("server/release", {});
    const made = await call("tokens/create", { labels: parseLabels(form.get("labels")) });
    setToken({ ...made, install: installLine(installer_sha256, made.join) });
  }
  return (
    <Dialog
      title="Add a host"
      submit={token ? undefined : { text: "Get the command", run: create }}
      status={token && <JoinStatus tokenId={token.token_id} />}
    >
      {token ? (
        <>
          {LOOPBACK.test(token.join) && (
            <p class="note warn">
              This address works on the server's machine alone. For others, start the server with{" "}
              <code>--listen 0.0.0.0</code>.
            </p>
          )}
          <p>
            Run this on the machine that is to join. It needs curl and Node. With <code>sudo</code> in front, it
            installs a service. It works once, until {formatTime(token.expires_at)}, and is not shown again.
          </p>
          <Command text={token.install} />
          <p>Or, if Muster is installed there:</p>
          <Command text={`muster agent --join ${shellWord(token.join)}`} />
        </>
      ) : (
        <>
          <p>A host is a machine with devices plugged into it. It joins with one command, and needs no open port.</p>
          <Field label="Labels" hint="Optional. Its devices inherit them, and the host cannot change them.">
            <input name="labels" class="mono" placeholder="pool=ci, site=oslo" />
          </Field>
        </>
      )}
    </Dialog>
  );
}

export function AddHostButton(): VNode | null {
  if (!hasRole("admin")) return null;
  return (
    <button type="button" class="primary" onClick={() => openDialog(<AddHost />)}>
      <Icon name="plus" />
      Add a host
    </button>
  );
}
